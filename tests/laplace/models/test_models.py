"""Each kind of model, unedited, against a Jacobian from plain autograd."""

import contextlib
import copy

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import linlap
from linlap.laplace.posterior import predictive_of

import dense
import trained
from trained import fit_fixed, mlp

pytestmark = pytest.mark.filterwarnings("ignore:The network is near chance")


def check(model, x, reference=None, call=lambda model, x: model(x), classes=3, **options):
    """Compare rows (through gamma), J v (through predictions) and J'u (through SGD's samples)."""
    y = torch.arange(len(x["input_ids"] if isinstance(x, dict) else x)) % classes
    posterior = fit_fixed(model, (x, y), n_samples=3, **options)
    logits, matrix = dense.jacobian(reference or model, list(posterior.prior_std), x, call)
    p = logits.softmax(1)
    rows = (p.sqrt()[..., None] * (matrix - p[:, None] @ matrix)).flatten(0, 1)
    precision = posterior.prior_precision
    assert posterior.effective_dimension == pytest.approx(
        dense.effective_dimension(rows @ rows.T, precision), rel=2e-3
    )
    prediction, samples = posterior.predict(x), dense.flat(posterior.weight_samples)
    assert dense.relative_error(prediction.mean, logits) < 1e-4
    assert (
        dense.relative_error(prediction.deviations, torch.einsum("ncp,kp->knc", matrix, samples))
        < 2e-3
    )
    cotangents = torch.randn(2, *logits.shape).to(prediction.mean)
    inputs = predictive_of(posterior).network.prepare(x)
    with linlap.runtime.precision.isolated(torch.device("cpu")):
        gradients = predictive_of(posterior).jacobian(inputs).vjp(inputs, cotangents)
    assert (
        dense.relative_error(gradients, cotangents.double().flatten(1) @ matrix.flatten(0, 1))
        < 2e-3
    )
    return posterior


class Net(nn.Module):
    """Two layers and a head, joined by `body`."""

    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.head, self.body = (
            nn.Linear(4, 4),
            nn.Linear(4, 4),
            nn.Linear(4, 3),
            body,
        )

    def forward(self, x):
        return self.head(self.body(self, x))


class Cube(torch.autograd.Function):
    """The usual custom function: no forward mode, no vmap rule, a differentiable backward."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class NumpyCube(Cube):
    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return torch.from_numpy(3 * ctx.saved_tensors[0].detach().numpy() ** 2 * grad.numpy())


class NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()


def under_no_grad(net, x):
    with torch.no_grad():
        x = net.a(x).tanh()
    return net.b(x).tanh()


BODIES = {
    "layer called twice, one unused": lambda net, x: net.a(net.a(x).tanh()).tanh(),
    "custom function": lambda net, x: net.b(Cube.apply(net.a(x))),
    "custom function, once differentiable": lambda net, x: net.b(x) + NumpyCube.apply(net.a(x)),
    "branch on the data": lambda net, x: net.b(net.a(x).tanh()) if x.abs().max() < 99 else x,
    "features under no_grad": under_no_grad,
    "inputs changed in place": lambda net, x: net.b(net.a(x.mul_(2)).relu_()),
}


@pytest.mark.parametrize("name", BODIES)
def test_awkward_forward_passes(name):
    check(Net(BODIES[name]), torch.randn(9, 4))


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    model = Net(
        lambda net, x: checkpoint(lambda h: net.b(h).tanh(), net.a(x), use_reentrant=reentrant)
    )
    reference = copy.deepcopy(model)
    reference.body = lambda net, x: net.b(net.a(x)).tanh()
    check(model, torch.randn(9, 4), reference)
    assert issubclass(torch.utils.checkpoint.CheckpointFunction, torch.autograd.Function)


def test_an_operation_without_a_derivative_is_named():
    with pytest.raises(RuntimeError, match="NoBackward"):
        fit_fixed(
            Net(lambda net, x: NoBackward.apply(net.a(x))), (torch.randn(9, 4), torch.arange(9) % 3)
        )


def test_weights_that_do_not_reach_the_outputs_are_refused():
    with pytest.raises(ValueError, match="Jacobian is zero"):
        fit_fixed(Net(under_no_grad), (torch.randn(9, 4), torch.arange(9) % 3), weights=["a"])


def test_tied_frozen_and_shared_parameters():
    model = Net(lambda net, x: net.b(net.again(net.a(x).tanh()).tanh()))
    model.b.weight, model.again = model.a.weight, model.a
    model.a.bias.requires_grad_(False)
    posterior = check(model, torch.randn(9, 4))
    assert list(posterior.prior_std) == ["a.weight", "b.bias", "head.weight", "head.bias"]


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.spectral_norm])
def test_reparametrised_layers(wrap):
    model = mlp(4, 5, 3)
    wrap(model[0])
    with torch.no_grad():
        model.eval()(torch.randn(1, 4))
        reference = copy.deepcopy(model)
    model(torch.randn(1, 4))
    check(model, torch.randn(9, 4), reference)


class Encoder(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.embed, self.head = kind, nn.Embedding(7, 4, padding_idx=0), nn.Linear(4, 3)
        self.position = nn.Parameter(torch.randn(5, 4))
        if kind in ("transformer", "sdpa"):
            layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
            self.core = (
                nn.TransformerEncoder(layer, 1) if kind == "transformer" else nn.Linear(4, 12)
            )
        else:
            self.core = getattr(nn, kind.split()[0])(4, 2, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        x = self.embed(tokens) + self.position
        if self.kind == "transformer":
            x = self.core(x, src_key_padding_mask=tokens == 0)
        elif self.kind == "sdpa":
            x = F.scaled_dot_product_attention(*self.core(x)[:, None].chunk(3, -1))[:, 0]
        elif self.kind == "LSTM packed":
            packed = nn.utils.rnn.pack_padded_sequence(x, (tokens > 0).sum(1), True, False)
            x = nn.utils.rnn.pad_packed_sequence(self.core(packed)[0], True)[0]
        else:
            x = self.core(x)[0]
        return self.head(x[:, 0])


@pytest.mark.parametrize("kind", ["transformer", "sdpa", "LSTM", "GRU", "LSTM packed"])
def test_attention_and_recurrence(kind):
    tokens = torch.randint(1, 7, (6, 5))
    tokens[::2, 3:] = 0
    posterior = check(Encoder(kind), tokens)
    assert "position" in posterior.prior_std
    assert not any("norm" in name for name in posterior.prior_std)
    assert torch.backends.mkldnn.enabled
    assert torch.backends.mha.get_fastpath_enabled()


def with_running_statistics(model, x):
    for _ in range(30):
        model.train()(x)
    return model


def test_torchvision_network_left_in_train_mode():
    x = torch.randn(4, 3, 32, 32)
    model = with_running_statistics(torchvision.models.shufflenet_v2_x0_5(num_classes=3), x)
    check(model, x, weights=["conv1.0", "stage3.1.branch2.3", "fc"], prior_precision=1e3)
    assert model.training


@pytest.mark.parametrize("name", ["test_efficientnet", "test_vit"])
def test_timm_networks(name):
    timm = pytest.importorskip("timm")
    x = torch.randn(4, 3, 32, 32)
    model = timm.create_model(name, num_classes=3, **({"img_size": 32} if "vit" in name else {}))
    check(with_running_statistics(model, x), x, prior_precision=1e3)


class Convolutional(nn.Module):
    def __init__(self, reuse):
        super().__init__()
        self.conv, self.norm, self.reuse = nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), reuse
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        hidden = self.conv(x)
        return (self.norm(hidden).tanh() + self.reuse * hidden).mean(2)


@pytest.mark.parametrize(("reuse", "weights"), [(0, None), (1, None), (0, ["*"])])
def test_folding_batch_norm_changes_no_answer(reuse, weights):
    x = torch.randn(9, 2, 6)
    check(with_running_statistics(Convolutional(reuse), x), x, weights=weights)


@pytest.mark.parametrize("lora", [False, True])
def test_hugging_face_classifier(lora):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = transformers.BertConfig(
        vocab_size=9,
        hidden_size=4,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=6,
        max_position_embeddings=6,
        num_labels=3,
        initializer_range=0.5,
    )
    model = transformers.BertForSequenceClassification(config)
    if lora:
        model.enable_input_require_grads()  # as fine-tuning with checkpointing does
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
        )
    mask = (torch.arange(6) < torch.tensor([6, 3, 4, 6, 2, 5])[:, None]).long()
    x = {"input_ids": torch.randint(1, 9, (6, 6)) * mask, "attention_mask": mask}
    posterior = check(model, x, call=lambda model, x: model(**x).logits)
    assert all("lora" in name or "classifier" in name for name in posterior.prior_std) == lora


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["DataParallel", "DDP", "compiled", "compiled layer"])
def test_wrappers_give_the_bare_models_posterior(wrapper, request, tmp_path):
    model, train, (x, _) = trained.blobs()
    if wrapper == "DDP":
        request.getfixturevalue("process_group")
    wrapped = {
        "DataParallel": nn.DataParallel,
        "DDP": nn.parallel.DistributedDataParallel,
        "compiled": torch.compile,
        "compiled layer": lambda m: nn.Sequential(torch.compile(m[0]), *m[1:]),
    }[wrapper](copy.deepcopy(model))
    fit_fixed(wrapped, train).save(tmp_path / "posterior")
    found = linlap.load(tmp_path / "posterior", model).predict(x).samples
    assert torch.equal(found, fit_fixed(model, train).predict(x).samples)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_dtypes(dtype):
    model = mlp(4, 5, 3).to(dtype)
    x = torch.randn(9, 4).to(dtype)
    variance = check(model, x).predict(x).variance
    assert variance.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert model[0].weight.dtype == dtype


@pytest.mark.parametrize("solver", ["exact", "dual", "sgd"])
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_grad_mode_changes_nothing(mode, solver):
    model, (x, y), _ = trained.blobs()
    results = []
    for context in (contextlib.nullcontext, mode):
        with context():
            posterior = trained.fit(
                copy.deepcopy(model),
                (x[:30].clone(), y[:30].clone()),
                solver=solver,
                n_samples=4,
                tolerance=0.5,
            )
            results.append(posterior.predict(x.clone()).deviations)
    assert results[0].abs().mean() > 0.01
    assert torch.equal(*results)


def test_weight_selection():
    model, train, _ = trained.digits()
    small = (train[0][:8], train[1][:8])

    def selected(weights, model=model):
        return list(fit_fixed(model, small, weights=weights).prior_std)

    assert selected("last_layer") == ["6.weight", "6.bias"]
    assert selected(["*.bias", "3"]) == ["0.bias", "1.bias", "3.weight", "3.bias", "6.bias"]
    assert selected(None, copy.deepcopy(model).requires_grad_(False)) == selected(None)
    with pytest.raises(ValueError, match="No parameter matches 'fc'"):
        selected(["fc"])
