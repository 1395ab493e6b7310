"""Every command on a second device, which is simulated and so needs a process of its own."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import linlap

import fresh

NETWORK = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32, 3))
"""
DRIVER = """
import json, sys, traceback
import simdevice
from linlap.cli.app import app

used, outcomes = [], {}
simdevice.watchers.append(lambda op, *_: used.append(op))
for name, words in json.loads(sys.argv[1]).items():
    used.clear()
    try:
        app([*words.split(), "--device", "sim", "--quiet"], standalone_mode=False)
        multiplied = any("mm" in str(op) for op in set(used))
        outcomes[name] = "" if multiplied else "It left the device idle."
    except Exception:
        outcomes[name] = traceback.format_exc()
print(json.dumps(outcomes))
"""
DATA = "--model device_net.py:build --data data.npz"
COMMANDS = {
    "fit": f"fit {DATA} --samples 4 --prior-precision 1 --out p",
    "evaluate": f"evaluate p {DATA} --limit 12 --report report.html --ood data.npz",
    "calibrate": f"calibrate p {DATA}".replace("data.npz", "held.npz"),
    "predict": f"predict p {DATA} --all-classes --out sim.csv",
    "export": f"export p {DATA} --directions 2 --out p.pt2",
    "export to ONNX": "export p --model device_net.py:build --out p.onnx",
    "gp fit": "gp fit table.csv --samples 2 --noise-column noise --out gp",
    "gp predict": "gp predict gp table.csv --out gp-sim.csv",
}


def test_every_command_runs_on_the_device_and_predicts_as_the_cpu_does(run):
    pixels = np.random.default_rng(0).integers(256, size=(40, 6, 6), dtype=np.uint8)
    np.savez("data.npz", x=pixels, y=np.arange(40) % 3)
    np.savez("held.npz", x=255 - pixels, y=np.arange(40) % 3)
    Path("device_net.py").write_text(NETWORK)
    Path("table.csv").write_text("x,y,noise\n" + "".join(f"{x},{x * x},1\n" for x in range(9)))
    done = fresh.python("-c", DRIVER, json.dumps(COMMANDS))
    assert not done.returncode, done.stderr
    outcomes = json.loads(done.stdout.splitlines()[-1])
    failures = [f"{name}: {error}" for name, error in outcomes.items() if error]
    assert not failures, "\n".join(failures)

    for command, file in [("predict", "sim.csv"), ("gp predict", "gp-sim.csv")]:
        run(*COMMANDS[command].replace(file, "cpu.csv").split())
        found, expected = (
            np.loadtxt(name, delimiter=",", skiprows=1, usecols=range(5))
            for name in (file, "cpu.csv")
        )
        np.testing.assert_allclose(found, expected, atol=1e-3)
    pixels = np.random.default_rng(1).random((5, 1, 6, 6), np.float32)
    (probs,) = onnxruntime.InferenceSession("p.onnx").run(["probs"], {"input": pixels})
    expected = linlap.load("p", runpy.run_path("device_net.py")["build"]()).predict(
        torch.tensor(pixels)
    )
    np.testing.assert_allclose(probs, expected.probs, atol=1e-3)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_device_that_is_not_there_is_refused(run, device):
    Path("t.csv").write_text("x,y\n1,2\n3,5\n")
    for words in (["fit", "t.csv"], ["predict", "gp.safetensors", "t.csv"]):
        assert "Try --device cpu" in run("gp", *words, "--device", device, fails=True)


def test_a_gaussian_process_runs_on_the_cpu_if_the_device_has_no_float64(run, monkeypatch):
    monkeypatch.setattr("linlap.cli.gp.own_device", str)
    Path("t.csv").write_text("x,y\n1,2\n3,5\n4,4\n")
    with pytest.warns(UserWarning, match="mps has no float64"):
        run("gp", "fit", "t.csv", "--device", "mps")
        found = run("gp", "predict", "gp.safetensors", "t.csv", "--device", "mps")
    assert found == run("gp", "predict", "gp.safetensors", "t.csv")
