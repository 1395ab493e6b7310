import unicodedata

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from linlap.cli.datasets import open_data
from linlap.cli.networks import load_network
from linlap.cli.preprocessing import Preparation

PIXELS = np.random.default_rng(0).integers(256, size=(6, 9), dtype=np.uint8)


def opened(folder, classes=None, labelled=False):
    return open_data(str(folder), "test", Preparation(grey=True), classes, labelled)


def test_every_way_of_saving_an_image_gives_its_pixels(tmp_path):
    image, exif = Image.fromarray(PIXELS), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    for name in ("turned.png", "turned.tif"):
        image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif)
    for name in ("a.tga", "a.pcx", "a.sgi", "a.pnm", "a.jp2", "a.dib"):
        image.save(tmp_path / name)
    image.save(tmp_path / "no extension", format="png")
    Image.fromarray(PIXELS.astype(np.float32) / 255).save(tmp_path / "floats.tif")
    Image.fromarray(PIXELS.astype(np.uint16) * 257).save(tmp_path / "deep.tif")
    Image.fromarray((PIXELS.astype(np.uint16) * 257).astype(">u2")).save(tmp_path / "big-end.tif")
    expected = (torch.from_numpy(PIXELS) / 255).expand(12, 1, 6, 9)
    torch.testing.assert_close(opened(tmp_path).inputs(), expected)
    for name in ("turned.png", "turned.tif"):
        torch.testing.assert_close(opened(tmp_path / name).inputs(), expected[:1])


@pytest.mark.parametrize("name", ["dark.png", "dark.pgm"])
def test_sixteen_bits_keep_their_precision(tmp_path, name):
    Image.fromarray(PIXELS.astype(np.uint16)).save(tmp_path / name)
    torch.testing.assert_close(
        opened(tmp_path).inputs()[0, 0] * 65535, torch.tensor(PIXELS).float()
    )


def test_floats_of_unknown_scale_are_refused(tmp_path):
    Image.fromarray(PIXELS.astype(np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif: its pixels are floats from"):
        opened(tmp_path).inputs()


@pytest.mark.parametrize("white", [255, 4095, 65535, 2**31 - 1])
def test_wide_integers_are_refused_as_their_scale_is_unknown(tmp_path, white):
    Image.fromarray((PIXELS / 255 * white).astype(np.int32)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match=r"a\.tif: its pixels are 32-bit"):
        opened(tmp_path).inputs()


def test_files_that_are_left_out_are_named(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    (tmp_path / "b.xcf").write_bytes(b"gimp xcf")
    with pytest.warns(UserWarning, match=r"Left out 1 file.*b\.xcf"):
        assert len(opened(tmp_path)) == 1


def test_two_spellings_of_an_accent_are_one_class(tmp_path):
    apart = unicodedata.normalize("NFD", "é")
    for number, name in enumerate([apart, "f", "é"]):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.fromarray(PIXELS).save(tmp_path / name / f"{number}.png")
    examples = opened(tmp_path, labelled=True)
    assert (examples.classes, examples.targets.tolist()) == (["f", "é"], [1, 0, 1])
    assert opened(tmp_path, [apart.upper(), "f"], labelled=True).targets.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("name", "file", "stated"),
    [
        ("mobilenet_v2", "mine.pt", "IMAGENET1K_V2"),
        ("mobilenet_v2", "mobilenet_v2-b0353104.pth", "IMAGENET1K_V1"),
        ("efficientnet_b0", "mine.pt", "DEFAULT"),
    ],
)
def test_a_torchvision_model_gets_its_weights_transform(name, file, stated, tmp_path):
    torch.save(torchvision.models.get_model(name, num_classes=2).state_dict(), tmp_path / file)
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(250, 333, 3), dtype="u1"))
    photo.save(tmp_path / "photo.png")
    preparation = load_network(name, tmp_path / file, "cpu")[1]
    found = open_data(str(tmp_path / "photo.png"), "test", preparation, None, labelled=False)
    expected = torchvision.models.get_model_weights(name)[stated].transforms()(photo)
    torch.testing.assert_close(found.inputs()[0], expected)
