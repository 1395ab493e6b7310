import copy
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import onnxruntime
import pytest
import torch
from torch import nn

import linlap
from linlap import models

import trained


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(9, 8, padding_idx=0), nn.Embedding(7, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, ids, mask):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.block(x, src_key_padding_mask=~mask)[:, 0])


@cache
def served(name):
    """A posterior, its module, and inputs as a tuple."""
    torch.manual_seed(0)
    labels = torch.arange(24) % 3
    if name == "mlp":
        model, data, (x, y) = trained.blobs()
        posterior = trained.fit(model, data, n_samples=8).calibrate((x, y), progress=False)
        inputs = (x,)
    elif name == "regression":
        model, data, (x, _) = trained.diabetes()
        posterior, inputs = trained.fit(model, data, "regression", n_samples=8), (x,)
    elif name == "resnet":
        model, inputs = models.resnet.ResNet(1, 3, (3,), 1), (torch.randn(24, 1, 6, 6),)
        model(3 * inputs[0] + 1)  # moves BatchNorm's statistics
        posterior = trained.fit_fixed(model, (inputs[0], labels))
    else:
        inputs = torch.randint(9, (24, 5)), torch.arange(5) <= 2 + labels[:, None]
        posterior = trained.fit_fixed(Transformer(), (inputs, labels))
    return posterior, posterior.module(), inputs


@cache
def exported(name):
    _, module, inputs = served(name)
    batch = torch.export.Dim("batch")
    example = tuple(x[:4] for x in inputs)
    return torch.export.export(module, example, dynamic_shapes=({0: batch},) * len(inputs))


def assert_agrees(outputs, posterior, inputs):
    prediction = posterior.predict(inputs if len(inputs) > 1 else inputs[0])
    for name, value in outputs.items():
        if (value := torch.as_tensor(value)).dtype == torch.bool:
            assert torch.equal(value, getattr(prediction, name)())
        else:
            expected = getattr(prediction, name)
            torch.testing.assert_close(value.float(), expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["mlp", "regression", "resnet", "transformer"])
def test_the_module_agrees_with_predict(name, monkeypatch):
    posterior, module, inputs = served(name)
    assert module.obstacle is None
    monkeypatch.setattr(module, "_untraced", pytest.fail)
    monkeypatch.setitem(linlap.laplace.predictive.module._WORKING, "cpu", 2**12)  # several parts
    extra = (
        ["total_variance"] if name == "regression" else ["probs", "entropy", "mutual_information"]
    )
    extra += ["sets", "accepted", "unfamiliar"] * (name == "mlp")
    for size in (1, 24):
        outputs = module(*(x[:size] for x in inputs))
        assert list(outputs) == ["mean", "variance", *extra]
        assert_agrees(outputs, posterior, [x[:size] for x in inputs])


def test_inputs_come_in_any_form_and_sequences_in_any_length(monkeypatch):
    posterior, module, (ids, mask) = served("transformer")
    assert_agrees(module(ids[:, :1], mask[:, :1]), posterior, (ids[:, :1], mask[:, :1]))
    monkeypatch.setattr(module, "_untraced", pytest.fail)
    ids, mask = ids[:, :3], mask[:, :3]
    for outputs in (
        module({"mask": mask, "ids": ids}),
        module(ids, mask=mask),
        module((ids, mask)),
    ):
        assert_agrees(outputs, posterior, (ids, mask))


def test_images_of_another_size_take_the_general_way():
    posterior, module, _ = served("resnet")
    inputs = (torch.randn(2, 1, 7, 9),)
    assert_agrees(module(*inputs), posterior, inputs)


def test_it_moves_copies_and_pickles():
    posterior, module, inputs = served("transformer")
    outputs = pickle.loads(pickle.dumps(module)).to(torch.float64).train()(*inputs)
    assert {value.dtype for value in outputs.values()} == {torch.float64}
    assert_agrees(outputs, posterior, inputs)
    assert all(value.is_meta for value in copy.deepcopy(module).to("meta")(*inputs).values())
    assert_agrees(module(*inputs), posterior, inputs)


def test_threads_and_autocast_get_the_same_numbers():
    _, module, (x,) = served("resnet")
    alone = [module(part) for part in x.split(2)] * 3
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(module, x.split(2) * 3)), alone, atol=0, rtol=0)
    with torch.autocast("cpu"), torch.inference_mode():
        torch.testing.assert_close(module(x[:2]), alone[0])


def test_saved_programs_run_where_linlap_cannot_be_imported(tmp_path):
    names = ["mlp", "resnet", "transformer"]
    for name in names:
        torch.export.save(exported(name), tmp_path / f"{name}.pt2")
        torch.save([x[:7].clone() for x in served(name)[2]], tmp_path / name)
    script = (
        "import json, sys, torch; sys.modules['linlap'] = None\n"
        f"for name in {names}:\n"
        "    program, inputs = torch.export.load(name + '.pt2').module(), torch.load(name)\n"
        "    runs = [program(*(x[:size] for x in inputs)) for size in (1, 7)]\n"
        "    print(json.dumps([{k: v.tolist() for k, v in run.items()} for run in runs]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    for name, line in zip(names, printed.splitlines(), strict=True):
        posterior, _, inputs = served(name)
        for size, outputs in zip((1, 7), json.loads(line), strict=True):
            assert_agrees(outputs, posterior, [x[:size] for x in inputs])


@pytest.mark.parametrize("name", ["mlp", "resnet", "transformer"])
def test_onnxruntime_agrees_with_predict(name):
    posterior, module, inputs = served(name)
    names = list(module(*inputs))
    converted = torch.onnx.export(exported(name), output_names=names, verbose=False).model_proto
    session = onnxruntime.InferenceSession(converted.SerializeToString())
    for size in (1, 7):
        batch = [x[:size] for x in inputs]
        feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), batch, strict=True)}
        outputs = dict(zip(names, session.run(names, feed), strict=True))
        assert_agrees(outputs, posterior, batch)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.special.i0(x), r"aten\.i0.*in the layer '1'"),
        (lambda x: x if x.abs().max() < 99 else -x, r"x\.abs\(\)\.max\(\) < 99"),
        (Doubled.apply, "custom autograd function"),
    ],
)
def test_what_cannot_be_exported_still_predicts_and_is_named(function, message):
    model, x = nn.Sequential(nn.Linear(2, 3), Apply(function), nn.Linear(3, 3)), torch.randn(9, 2)
    posterior = trained.fit_fixed(model, (x, torch.arange(9) % 3))
    module = posterior.module()
    assert_agrees(module(x), posterior, (x,))
    with pytest.raises(RuntimeError, match=message):
        torch.export.export(module, (x,))


def test_one_direction_that_is_near_zero_by_chance_does_not_take_the_variance_away():
    model, train, (x, _) = trained.diabetes()
    posterior = trained.fit(model, train, "regression")
    found = posterior.module(train[0], directions=1)(x)["variance"]
    assert (found > posterior.predict(x).variance / 10).all()
