"""Stand-ins for the data sets that the recipes and the benchmarks read."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

ROOT = Path(__file__).parents[2]
UCI_INPUTS = {"protein": 9, "keggdirected": 20, "bike": 17, "pol": 26, "elevators": 18}


def save(folder, split, x, y):
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / f"{split}.npz", x=x, y=y)


def crops(count):
    photos = load_sample_images().images
    return np.stack(
        [photos[i % 2][2 * i % 390 :][:32, 3 * i % 601 :][:, :32] for i in range(count)]
    )


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A scratch folder with the repository's weights, and the recipes' data."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checkpoints").symlink_to(ROOT / "checkpoints")
    images, digits = crops(128), load_digits()
    for split, part in (("train", slice(1200)), ("test", slice(1200, 1700))):
        for name in ("mnist", "cifar10"):
            save(tmp_path / "data" / name, split, digits.images[part], digits.target[part])
        save(tmp_path / "cifar", split, images, np.arange(128) % 2)
    for index, image in enumerate(images[:12]):
        folder = tmp_path / "folders" / ("train" if index < 6 else "val") / str(index % 2)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")


@pytest.fixture(scope="session")
def benchmark_data(tmp_path_factory):
    """A folder with the files and the shapes that the benchmarks expect under data/."""
    data, digits, random = tmp_path_factory.mktemp("data"), load_digits(), np.random.default_rng(0)
    enlarged = np.pad(15 * digits.images.repeat(3, 1).repeat(3, 2), ((0, 0), (2, 2), (2, 2)))
    images = crops(1020)  # sets by class need 800 test images
    # The small networks train on MNIST's images from number 20,000 on.
    for split, count, part in (("train", 20_100, slice(220)), ("test", 200, slice(220, None))):
        rows = random.integers(len(enlarged), size=count)
        save(data / "mnist", split, enlarged[rows].astype(np.uint8), digits.target[rows])
        for name in ("cifar10", "cifar100"):
            save(data / name, split, images[part], np.arange(len(images[part])) % 10)
    for name, width in UCI_INPUTS.items():
        x = random.normal(size=(2400, width))
        table = np.c_[x, np.sin(x[:, 0]) + x[:, 1] + random.normal(size=len(x))]
        (data / "uci" / name).mkdir(parents=True)
        np.savetxt(data / "uci" / name / "data.csv.gz", table, "%.4f", ",")
        np.savetxt(data / "uci" / name / "test_mask.csv.gz", x[:, 2:4] > 1.5, "%d", ",")
    learnt = {"noise_std": 0.5, "signal_std": 1.0, "lengthscales": [4.0] * UCI_INPUTS["protein"]}
    (data / "uci/split0.json").write_text(json.dumps({"protein": learnt}))
    return data
