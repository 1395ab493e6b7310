import csv
import html
import io
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import linlap
from linlap import models

import trained

CHECKPOINT = Path(models.__file__).parent / "digits.safetensors"
MODEL = ["--model", "digits_resnet", "--checkpoint", CHECKPOINT]
QUICK = ["--weights", "last_layer", "--samples", 4, "--prior-precision", 1]
NAMES = ["=1+1", "B", "c, d", "d", "e", "f", "g", "h", "i", "é"]


@pytest.fixture
def digits(tmp_path):
    """Sixty digits as data.npz and as class folders."""
    x, y = (part[:60] for part in models.digits_data()[1])
    pixels = (x[:, 0] * 255).round().byte().numpy()
    np.savez(tmp_path / "data.npz", x=pixels, y=y.numpy())
    for index, (image, label) in enumerate(zip(pixels, y, strict=True)):
        (tmp_path / "folders" / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "folders" / NAMES[label] / f"{index:02}.png")
    return pixels, y


def gamma(run, data, *options):
    return json.loads(
        run("fit", *MODEL, *QUICK, "--prior", "isotropic", "--data", data, "--json", *options)
    )["effective_dimension"]


def test_commands_agree_with_the_library(run, digits):
    model = linlap.load_checkpoint(models.digits_resnet(), CHECKPOINT)
    x, y = torch.from_numpy(digits[0])[:, None] / 255, digits[1]
    expected = trained.fit(model, (x, y), weights="last_layer", n_samples=4, prior_precision=1)
    assert "Saved posterior.safetensors" in run("fit", *MODEL, *QUICK, "--data", "data.npz")
    rest = ["posterior.safetensors", *MODEL, "--data", "data.npz"]
    scores = json.loads(run("evaluate", *rest, "--json"))
    assert scores["linlap"]["nll"]["value"] == pytest.approx(
        -float(expected.predict(x).log_prob(y).mean()), rel=1e-4
    )
    table = run("evaluate", *rest, "--limit", 20, "--views", "none")
    assert re.search(r"20 examples +plain network +linlap", table) and "views" not in table
    mirrored = json.loads(run("evaluate", *rest, "--json", "--views", "mirrored"))
    assert mirrored["plain"]["views_ll_2"]["value"] < scores["plain"]["views_ll_2"]["value"]
    rows = list(csv.DictReader(io.StringIO(run("predict", *rest, "--all-classes"))))
    assert [float(row["p_3"]) for row in rows] == pytest.approx(
        expected.predict(x).probs[:, 3].tolist(), rel=1e-3
    )


def test_folders_as_people_keep_them(run, digits, tmp_path):
    clean = gamma(run, "data.npz")
    assert gamma(run, "folders") == pytest.approx(clean, rel=1e-4)
    for number, file in enumerate(sorted(tmp_path.glob("folders/*/*.png"))):
        image = Image.open(file).copy()
        file.unlink()
        if number % 4 == 0:
            image = Image.fromarray(np.asarray(image).astype(np.uint16) * 257)
        elif number % 4 == 1:
            image = Image.fromarray(np.pad(np.asarray(image), ((0, 0), (3, 3)))).convert("RGBA")
        image.save(file.with_suffix([".png", ".PNG", ".BMP", ".Tiff"][number % 4]))
    for stray in [
        "README.txt",
        "cover.png",
        "B/Thumbs.db",
        "B/._00.png",
        ".cache/x.png",
        "__MACOSX/B/x.png",
        "logs/a.txt",
    ]:
        (tmp_path / "folders" / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "folders" / stray).write_text("not an image")
    assert gamma(run, "folders") == pytest.approx(clean, rel=1e-4)
    (tmp_path / "folders/B/broken.jpg").write_text("not an image")
    assert "broken.jpg" in run("fit", *MODEL, "--data", "folders", fails=True)


def test_class_order_comes_from_a_file_and_is_remembered(run, digits, tmp_path):
    (tmp_path / "folders/=1+1").rename(tmp_path / "folders/z")
    with pytest.warns(UserWarning, match="near chance"):
        gamma(run, "folders")
    names = ["Z ", "", *NAMES[1:]]
    (tmp_path / "classes.txt").write_text("\r\n".join(names), encoding="utf-8-sig")
    gamma(run, "folders", "--classes", "classes.txt")
    shutil.rmtree(tmp_path / "folders/d")
    scores = json.loads(
        run("evaluate", "posterior.safetensors", *MODEL, "--data", "folders", "--json")
    )
    assert scores["linlap"]["accuracy"]["value"] > 0.9
    (tmp_path / "classes.txt").write_text("\n".join(["class", *names]), encoding="utf-8")
    assert "no heading" in run(
        "fit", *MODEL, "--data", "folders", "--classes", "classes.txt", fails=True
    )


def test_users_text_stays_text(run, digits, tmp_path):
    name = "<img src=x onerror=alert(1)>"
    gamma(run, "folders", "--out", name)
    run("predict", name, *MODEL, "--data", "folders", "--out", "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["input"].startswith("'=1+1/")
    assert {"'=1+1", "c, d", "é"} < {row["class"] for row in rows}

    np.savez(
        "noise.npz", x=np.random.default_rng(0).integers(256, size=(20, 12, 12, 3), dtype=np.uint8)
    )
    run(
        "evaluate", name, *MODEL, "--data", "folders", "--report", "page.html", "--ood", "noise.npz"
    )
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert name not in page
    assert html.escape(name) in page
    titles = re.findall(r'<img alt="([^"]*)" src="data:image/png', page)
    assert {
        "Risk against coverage",
        "Out-of-distribution detection",
        "NLL under noise",
        "NLL under blur",
    } < set(titles)
    assert page.count("<img") == len(titles)


def test_regression_with_the_users_own_module(run, tmp_path):
    model, (x, y), _ = trained.diabetes()
    (tmp_path / "users_network.py").write_text(
        "import trained\ndef build():\n    return trained.mlp(10, 8, 1)\n"
    )
    torch.save(model.state_dict(), "weights.pt")
    np.savez("data.npz", X_train=x.double().numpy(), y_train=y[:, 0].numpy(), X_test=x[:5].numpy())
    rest = ["--model", "users_network:build", "--checkpoint", "weights.pt", "--data", "data.npz"]
    run("fit", *rest, "--likelihood", "regression")
    rows = list(csv.DictReader(io.StringIO(run("predict", "posterior.safetensors", *rest))))
    expected = (
        trained.fit(model, (x, y), "regression", n_samples=32).predict(x[:5]).interval(0.9)[1]
    )
    assert [float(row["upper_90"]) for row in rows] == pytest.approx(
        expected[:, 0].tolist(), rel=1e-4
    )
    np.savez("data.npz", x_val=1.01 * x.numpy(), y_val=y.numpy(), x_test=x[:40], y_test=y[:40])
    run("calibrate", "posterior.safetensors", *rest)
    run("evaluate", "posterior.safetensors", *rest, "--report", "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    for part in ("Coverage of intervals", "Error against predicted", "unfamiliar at 5%"):
        assert part in page


def test_torchvision_model_on_torchvisions_cifar(run, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(30, 32, 32, 3), dtype=np.uint8)
    stand_in = SimpleNamespace(data=pixels, targets=[0, 1, 2] * 10, classes=["a", "b", "c"])
    monkeypatch.setattr(torchvision.datasets, "CIFAR100", lambda *args, **kwargs: stand_in)
    model = torchvision.models.squeezenet1_1(num_classes=3).eval()
    torch.nn.init.ones_(model.classifier[1].bias)
    torch.save(model.state_dict(), "weights.pt")
    rest = ["--model", "squeezenet1_1", "--checkpoint", "weights.pt", "--data", "cifar100"]
    run("fit", *rest, *QUICK, "--limit", 8)
    normalise = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    x = normalise(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
    expected = linlap.load("posterior.safetensors", model).predict(x).entropy
    rows = list(csv.DictReader(io.StringIO(run("predict", "posterior.safetensors", *rest))))
    assert [float(row["entropy"]) for row in rows] == pytest.approx(expected.tolist(), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "missing/posterior", "--data", "nowhere"], "Cannot write"),
        (["--out", "data.npz"], "Write somewhere else"),
        (["--data", "nowhere"], "no data at"),
        (["--data", "objects.npz"], "file of numbers"),
        (["--data", "unnamed.npz"], "Name the inputs x"),
        (["--model", "resnet21"], "Unknown model"),
        (["--model", "resnet20"], "does not fit the model"),
        (["--model", "nowhere:build"], "Cannot build"),
        (["--mean", "a"], "--mean takes numbers"),
        (["--mean", "1,2,3"], "1 channel"),
        (["--device", "abacus"], "Cannot use the device"),
    ],
)
def test_mistakes_get_one_message(run, digits, options, message):
    np.savez("objects.npz", x=np.array([{}]), y=[0])
    np.savez("unnamed.npz", a=[0], b=[0])
    assert message in run("fit", *MODEL, "--data", "data.npz", *options, fails=True)


def test_a_dry_run_estimates_and_writes_nothing(run, digits):
    command = ["fit", *MODEL, *QUICK, "--data", "data.npz", "--dry-run", "--state", "state"]
    assert re.search(r"60 examples, 250 weights.*GiB.*the whole fit", run(*command), re.S)
    assert json.loads(run(*command, "--json", "--solver", "dual"))["rows"] > 0
    assert not Path("posterior.safetensors").exists() and not Path("state").exists()
    assert "GiB" in run(*command, "--max-memory-gib", 1e-6, fails=True)


def test_calibrate_takes_the_validation_split_and_agrees_with_the_library(run, digits):
    x, y = (part[100:220] for part in models.digits_data()[1])
    np.savez("splits.npz", x_val=x.numpy(), y_val=y.numpy(), x_test=x[:2].numpy(), y_test=[0, 0])
    gamma(run, "data.npz")
    model = models.digits_resnet(trained=True)
    expected = linlap.load("posterior.safetensors", model).calibrate((x, y), progress=False)
    assert "120 examples" in run(
        "calibrate", "posterior.safetensors", *MODEL, "--data", "splits.npz"
    )
    found = linlap.load("posterior.safetensors", model)
    assert (found.temperature, found.spread) != (1, 1) and found.notes == expected.notes
    torch.testing.assert_close(found.predict(x).probs, expected.predict(x).probs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("form", ["npz", "folder", "ignored"])
def test_calibrate_takes_inputs_without_labels(run, digits, form):
    pixels = (255 * models.digits_data()[1][0][100:160, 0]).byte().numpy()
    np.savez("npz.npz", x=pixels)
    np.savez("ignored.npz", x=pixels, y=np.zeros(60))
    Path("folder").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"folder/{number}.png")
    gamma(run, "data.npz")
    rest = ["posterior.safetensors", *MODEL, "--data", form + ".npz" * (form != "folder")]
    assert "no labels" in run("calibrate", *rest, *["--no-labels"] * (form == "ignored"))
    row = next(csv.DictReader(io.StringIO(run("predict", *rest))))
    assert "unfamiliar" in row and not {"accepted", "set_90"} & set(row)
    assert "needs labels" in run("predict", *rest, "--error", 0.1, fails=True)


def test_a_carriage_return_in_a_name_stays_in_its_cell(run, digits, tmp_path):
    (tmp_path / "folders/B").rename(tmp_path / "folders/B\rb")
    run("fit", *MODEL, *QUICK, "--data", "folders")
    for command in ("predict", "audit"):
        run(command, "posterior.safetensors", *MODEL, "--data", "folders", "--out", "out.csv")
        with open("out.csv", newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        assert len(rows) == 60 and sum("B\rb" in row["input"] for row in rows) == sum(
            digits[1] == 1
        )


@pytest.mark.parametrize("command", ["predict", "export"])
def test_commands_say_what_is_left_out_and_that_nothing_is_accepted(run, digits, command):
    x, y = (part[60:260].numpy() for part in models.digits_data()[1])
    run("fit", *MODEL, *QUICK, "--data", "data.npz")
    for count, remark in ((50, "`accepted` is left out"), (200, "Nothing is accepted")):
        np.savez("held.npz", x=x[:count], y=np.roll(y[:count], 1))
        rest = ["posterior.safetensors", *MODEL, "--data", "held.npz"]
        run("calibrate", *rest)
        with pytest.warns(UserWarning, match=remark):
            run(command, *rest)
