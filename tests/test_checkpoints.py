import argparse
import collections
import contextlib
import copy
import datetime
import json
import shutil
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file, save_model
from torch import nn

import linlap
from linlap import models


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def save_as_from_a_gpu(weights, path):
    torch.save(weights, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:7"))
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(path, weights_only=True)


FORMS = {
    "plain.SAFETENSORS": save_file,
    "plain.pt": torch.save,
    "gpu.pt": save_as_from_a_gpu,
    "inside.pth.tar": lambda w, p: torch.save(
        {"state_dict": w, "best": np.float64(0.9), "args": argparse.Namespace(lr=1)}, p
    ),
    "model.pt": lambda w, p: torch.save(
        {"model": prefixed("module.", w), "optimizer": {"state": {}}}, p
    ),
    "compiled.pt": lambda w, p: torch.save(prefixed("module._orig_mod.", w), p),
    "lightning.ckpt": lambda w, p: torch.save(
        {
            "epoch": 3,
            "pytorch-lightning_version": "2.5",
            "hyper_parameters": {"lr": 0.1},
            "state_dict": prefixed("net.", w) | {"loss.weight": torch.ones(2)},
        },
        p,
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_checkpoints_as_people_save_them(name, tmp_path):
    weights = network().state_dict()
    FORMS[name](weights, tmp_path / name)
    torch.testing.assert_close(
        linlap.load_checkpoint(network(), tmp_path / name).state_dict(), weights
    )


def test_tied_weights_saved_once(tmp_path):
    one, other = (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)) for _ in range(2))
    for model in (one, other):
        model[1].weight = model[0].weight
    save_model(one, tmp_path / "tied.safetensors")
    linlap.load_checkpoint(other, tmp_path / "tied.safetensors")
    torch.testing.assert_close(other.state_dict(), one.state_dict())


def test_a_mismatch_lists_the_keys_and_changes_nothing(tmp_path):
    model, weights = network(), network().state_dict()
    before = copy.deepcopy(model.state_dict())
    weights["fc.weight"], weights["2.bias"] = weights.pop("2.weight"), torch.zeros(5)
    torch.save(weights, tmp_path / "other.pt")
    with pytest.raises(
        ValueError, match=r"(?s)missing.*2\.weight.*not in the model: fc\.weight.*2\.bias \(5,\)"
    ):
        linlap.load_checkpoint(model, tmp_path / "other.pt")
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save(network(), path), "holds a pickled torch.nn"),
        (lambda path: path.write_bytes(b"PK\x03\x04 cut"), "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: torch.save({"epoch": 3}, path), r"no weights.*\['epoch'\]"),
    ],
)
def test_files_without_plain_weights_are_refused(write, message, tmp_path):
    write(tmp_path / "file.pt")
    with pytest.raises(ValueError, match=message):
        linlap.load_checkpoint(network(), tmp_path / "file.pt")


def test_our_cifar_checkpoint_fits_its_architecture(request):
    path = request.config.rootpath / "checkpoints" / "resnet20-cifar100.safetensors"
    assert linlap.load_checkpoint(models.resnet20(), path).bn1.num_batches_tracked == 28 * 390


@pytest.mark.parametrize("key", ["state_dict_ema", "model_ema"])
def test_averaged_weights_come_first(key, tmp_path):
    raw, mean, path = network(), torch.optim.swa_utils.AveragedModel(network()), tmp_path / "c.pt"
    torch.save({"state_dict": raw.state_dict(), key: mean.state_dict()}, path)
    for averaged, expected in [(True, mean.module), (False, raw)]:
        found = linlap.load_checkpoint(network(), path, averaged=averaged)
        torch.testing.assert_close(found.state_dict(), expected.state_dict())


def test_settings_beside_the_weights_are_skipped_without_being_built(tmp_path, monkeypatch):
    weights = network().state_dict()
    settings = collections.defaultdict(list, root=tmp_path, windows=PureWindowsPath("C:/data"))
    settings |= {"day": datetime.datetime.now(), "mean": np.ones(3), "loss": nn.CrossEntropyLoss()}
    settings |= {"version": torch.__version__, "activation": nn.functional.gelu}
    torch.save({"hyper_parameters": settings, "state_dict": weights}, tmp_path / "c.ckpt")
    monkeypatch.setattr(nn.CrossEntropyLoss, "__setstate__", pytest.fail)
    for allowed in ([], [collections.defaultdict]):  # as torch_geometric allows it
        with torch.serialization.safe_globals(allowed):
            found = linlap.load_checkpoint(network(), tmp_path / "c.ckpt")
            assert set(allowed) <= set(torch.serialization.get_safe_globals())
        torch.testing.assert_close(found.state_dict(), weights)


def test_a_pickled_call_is_refused_and_not_made(tmp_path):
    class Call:
        def __reduce__(self):
            return Path.touch, (tmp_path / "made",)

    class Other:
        def __reduce__(self):
            return shutil.copy, (tmp_path / "c.pt", tmp_path / "made")

    torch.save({"state_dict": network().state_dict(), "x": Call()}, tmp_path / "c.pt")
    with contextlib.suppress(ValueError):
        linlap.load_checkpoint(network(), tmp_path / "c.pt")
    torch.save({"state_dict": network().state_dict(), "x": Other()}, tmp_path / "c.pt")
    with pytest.raises(ValueError, match=r"pickled shutil\.copy"):
        linlap.load_checkpoint(network(), tmp_path / "c.pt")
    assert not (tmp_path / "made").exists()


def test_shards_and_the_format_before_zip_files(tmp_path):
    weights = network().state_dict()
    shards = {key: f"part{key[0]}.safetensors" for key in weights}
    for name in set(shards.values()):
        save_file({k: v for k, v in weights.items() if shards[k] == name}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    old = {"model": weights, "best": np.float64(1), "args": argparse.Namespace(root=tmp_path)}
    torch.save(old, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    for name in ("model.safetensors.index.json", "old.pt"):
        found = linlap.load_checkpoint(network(), tmp_path / name)
        torch.testing.assert_close(found.state_dict(), weights)


@pytest.mark.parametrize(
    ("build", "renamed"),
    [
        (lambda zoo: zoo.DenseNet(2, (1,), 4), {"layer1.norm1": "layer1.norm.1"}),
        (
            lambda zoo: zoo.VisionTransformer(4, 2, 1, 1, 4, 4),
            {"mlp.0": "mlp.linear_1", "mlp.3": "mlp.linear_2"},
        ),
        (lambda zoo: zoo.MNASNet(0.1, 2), {}),
    ],
)
def test_the_names_in_torchvisions_own_files(build, renamed, tmp_path):
    weights = build(torchvision.models).state_dict()
    stored = dict(weights)
    for new, old in renamed.items():
        stored = {key.replace(new, old): value for key, value in stored.items()}
        assert stored.keys() != weights.keys()
    torch.save(stored, tmp_path / "c.pth")
    found = linlap.load_checkpoint(build(torchvision.models), tmp_path / "c.pth")
    torch.testing.assert_close(found.state_dict(), weights)
