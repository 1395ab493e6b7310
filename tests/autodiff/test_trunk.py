"""What does not depend on the uncertain weights runs once, and no answer changes."""

import pytest
import torch
from torch import nn

from linlap import models
from linlap.autodiff import forward
from linlap.autodiff.jacobian import Jacobian
from linlap.laplace.model import training_set
from linlap.network.network import Network
from linlap.network.pytree import take, tensors

import dense
import trained


def check(model, weights, x, call=lambda model, x: model(x), example=None):
    """Compare products on some of the features with dense ones. Return their size an example."""
    network = Network(model.double())
    network.select(weights, x)
    jacobian = Jacobian(network, x if example is None else example)
    assert jacobian.has_trunk
    features, outputs = jacobian.features(x)
    expected, matrix = dense.jacobian(model, list(network.weights), x, call)
    assert dense.relative_error(outputs, expected) < 1e-9
    some, matrix = take(features, [4, 1]), matrix[[4, 1]].flatten(1, -2)
    vectors, cotangents = torch.randn(3, network.size).double(), torch.randn_like(outputs[:2])
    products = torch.einsum("ncp,kp->knc", matrix, vectors)
    assert dense.relative_error(jacobian.jvp(some, vectors).flatten(2), products) < 1e-9
    rows = vectors[:2].clone()
    jacobian.write_rows(some, cotangents, torch.ones_like(rows[0]), rows)
    assert dense.relative_error(rows, (cotangents.flatten(1)[:, None] @ matrix)[:, 0]) < 1e-9
    return sum(part[0].numel() for part in tensors(features))


@pytest.mark.parametrize(
    ("weights", "numbers"),
    [("last_layer", 24), (["layer2", "fc"], 12 * 64), (["layer2.0.conv2"], 2 * 24 * 16)],
)
def test_only_what_the_uncertain_layers_need_is_kept(weights, numbers):
    x = models.digits_data()[0][0][:5].double()
    assert check(models.digits_resnet(trained=True), weights, x) == numbers


@pytest.mark.parametrize(("reads_the_shape", "size"), [(False, 1), (True, 8)])
def test_a_result_that_is_never_read_is_not_filled_in_at_its_full_size(reads_the_shape, size):
    sizes = []

    def run(net, x):
        hidden = net.stem(x).relu_()
        sizes.append(hidden.shape[1])
        return net.head(net.body(hidden)) * (hidden.shape[1] if reads_the_shape else 1)

    model = trained.Net(
        run, stem=nn.Linear(300, 8), body=nn.Linear(8, 9000), head=nn.Linear(9000, 1)
    )
    check(model, ["head"], torch.randn(5, 300).double())
    assert sizes[-2] == size


def test_a_language_model_is_spared_its_early_layers(monkeypatch):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    monkeypatch.setattr(forward, "_TRUNK_FLOPS", 0)
    config = transformers.GPT2Config(
        vocab_size=5, n_positions=4, n_embd=8, n_layer=3, n_head=2, initializer_range=0.5
    )
    lora = peft.LoraConfig(
        r=2, layers_to_transform=[2], init_lora_weights=False, fan_in_fan_out=True
    )
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
    x = {"input_ids": torch.randint(5, (5, 4)), "attention_mask": torch.ones(5, 4).long()}
    x["attention_mask"][4, 2:] = 0
    assert check(model, None, x, lambda model, x: model(**x).logits) <= 4 * (2 + 5 * 8)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.early, self.late, self.head = nn.Linear(9, 9), nn.Linear(9, 9), nn.Linear(9, 2)

    def forward(self, x):
        early = self.early(x)
        outputs = self.head(self.late(early))
        return outputs * early[:, :2] if early.abs().max() > 50 else outputs


def test_examples_that_take_another_path_keep_their_inputs(monkeypatch):
    monkeypatch.setattr(forward, "_TRUNK_FLOPS", 0)
    x = torch.randn(5, 9).double()
    check(Branching(), ["head"], 1e3 * x, example=x)


class Counted(nn.Sequential):
    examples = 0

    def forward(self, x):
        Counted.examples += len(x)
        return super().forward(x)


@pytest.mark.parametrize("solver", ["dual", "sgd"])
def test_a_fit_and_a_prediction_run_the_trunk_once(solver, monkeypatch):
    *layers, head = trained.mlp(4, 400, 200, 3)
    model, x = nn.Sequential(Counted(*layers), head), torch.randn(300, 4)
    train, options = (x, model(x).argmax(1)), {"weights": "last_layer", "solver": solver}
    Counted.examples = 0
    posterior = trained.fit_fixed(model, train, **options, prior_precision=50.0)
    assert Counted.examples < 1.25 * len(x)
    posterior.predict(x[:4])
    Counted.examples = 0
    posterior.predict(x)
    assert Counted.examples == len(x)

    monkeypatch.setattr(training_set, "_KEPT_SHARE", 0)
    without_room = trained.fit_fixed(model, train, **options, prior_precision=50.0)
    assert Counted.examples > 3 * len(x)
    torch.testing.assert_close(without_room.weight_samples, posterior.weight_samples)
