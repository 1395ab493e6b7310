import csv
import errno
import io
import json
import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import linlap
from linlap.cli import export

import trained

REST = ["posterior", "--model", "users_blobs:build", "--checkpoint", "weights.pt"]


@pytest.fixture
def posterior(run, tmp_path):
    model, data, (x, _) = trained.blobs()
    (tmp_path / "users_blobs.py").write_text("import trained\nbuild = lambda: trained.mlp(4, 6, 3)")
    torch.save(model.state_dict(), "weights.pt")
    np.savez("inputs.npz", x=x.numpy())
    posterior = trained.fit_fixed(model, data)
    posterior.notes = {"classes": ["a", "b", "c"]}
    posterior.save("posterior")
    return posterior


def test_a_program_for_torch(run, posterior):
    assert "takes (N, 4)" in run("export", *REST)
    x, notes = trained.blobs()[2][0], {"notes.json": ""}
    found = torch.export.load("posterior.pt2", extra_files=notes).module()(x)
    torch.testing.assert_close(found["probs"], posterior.predict(x).probs, atol=1e-3, rtol=0)
    assert json.loads(notes["notes.json"]) == posterior.notes


def test_a_compressed_posterior_for_onnx(run, posterior):
    run("export", *REST, "--out", "p.onnx", "--data", "inputs.npz", "--directions", 2)
    x = trained.blobs()[2][0]
    assert not Path("p.onnx.data").exists()
    (found,) = onnxruntime.InferenceSession("p.onnx").run(["probs"], {"input": x[:1].numpy()})
    expected = posterior.module(x, directions=2)(x[:1])["probs"]
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-3, rtol=0)


def test_fit_saves_a_compressed_posterior_that_exports(run, posterior):
    model, (x, y), _ = trained.blobs()
    np.savez("train.npz", x=x.numpy(), y=y.numpy())
    run(
        "fit", *REST[1:], "--data", "train.npz", "--samples", 8, "--directions", 1, "--out", "light"
    )
    light = linlap.load("light", model)
    assert "8 samples compressed to 1" in repr(light)
    run("export", "light", *REST[1:])
    found = torch.export.load("posterior.pt2").module()(x)["probs"]
    torch.testing.assert_close(found, light.predict(x).probs, atol=1e-3, rtol=0)


def test_the_flags_set_the_decisions_of_a_program_and_of_a_sheet(run, posterior):
    flags = ["--level", 0.8, "--by-class", "--error", 0.2, "--false-alarms", 0.3]
    assert "calibrate" in run("export", *REST, *flags, fails=True)
    x, y = trained.blobs()[2]
    posterior.calibrate((x, y), progress=False).save("posterior")
    own = posterior.predict(x)
    expected = {"accepted": own.accepted(0.2), "unfamiliar": own.unfamiliar(0.3)}
    run("export", *REST, *flags)
    found = torch.export.load("posterior.pt2").module()(x)
    sheet = run("predict", *REST, "--data", "inputs.npz", *flags)
    rows = list(csv.DictReader(io.StringIO(sheet)))
    assert torch.equal(found["sets"], own.sets(0.8, by_class=True))
    for name, values in expected.items():
        assert 0 < values.sum() < len(x) and torch.equal(found[name], values)
        assert [row[name] == "1" for row in rows] == values.tolist()


def files(folder):
    return {f.name: f.is_file() and f.read_bytes() for f in folder.iterdir()}


def test_large_weights_go_to_a_data_file_that_moves_with_it(run, posterior, monkeypatch, tmp_path):
    monkeypatch.setattr(export, "_ONE_FILE_BYTES", 100)
    (folder := tmp_path / "out").mkdir()
    (folder / "p.onnx.data").write_text("earlier")
    assert "p.onnx.data" in run("export", *REST, "--out", "out/p.onnx")
    assert files(folder).keys() == {"p.onnx", "p.onnx.data"}
    assert (folder / "p.onnx.data").stat().st_size > 1000
    folder.rename("moved")
    x, session = trained.blobs()[2][0], onnxruntime.InferenceSession("moved/p.onnx")
    (found,) = session.run(["probs"], {"input": x.numpy()})
    np.testing.assert_allclose(found, posterior.predict(x).probs, atol=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["notes"]) == posterior.notes


@pytest.mark.parametrize("earlier", [[], ["p.onnx", "p.onnx.data"]])
@pytest.mark.parametrize("failing", ["the check", "p.onnx.data", "p.onnx"])
def test_a_failure_leaves_both_files_as_they_were(monkeypatch, tmp_path, earlier, failing):
    def replace(source, target):
        if target == tmp_path / failing and source.read_text() == "new":
            raise OSError(errno.ENOSPC, "No space left on device")
        os.replace(source, target)

    for name in earlier:
        (tmp_path / name).write_text(f"earlier {name}")
    before = files(tmp_path)
    monkeypatch.setattr(Path, "replace", replace)
    with (
        pytest.raises((OSError, RuntimeError), match=r"disk is full|another probs"),
        export._replacing_with_data(tmp_path / "p.onnx") as scratch,
    ):
        scratch.write_text("new")
        scratch.with_name("p.onnx.data").write_text("new")
        if failing == "the check":
            raise RuntimeError("another probs")
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    ("options", "message"), [(["--out", "p.bin"], ".pt2 or .onnx"), (["--directions", 1], "--data")]
)
def test_mistakes_get_one_message(run, posterior, options, message):
    assert message in run("export", *REST, *options, fails=True)
