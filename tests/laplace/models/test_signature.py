import copy

import pytest
import torch
from torch import nn

import linlap
from linlap.files import storage

import trained


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head, self.squash = nn.Embedding(7, 4), nn.Linear(4, 3), nn.GELU()

    def forward(self, ids, mask):
        return self.head((self.squash(self.table(ids)) * mask[..., None]).sum(1))


class Logarithm(nn.Module):
    def forward(self, x):
        return x.abs().log() + 0 * (x + 0.1).sqrt()


def convolutional():
    layers = nn.Conv1d(2, 3, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    return nn.Sequential(*layers), torch.randn(30, 2, 8)


def tokens():
    return Tokens(), {"ids": torch.randint(7, (30, 5)), "mask": torch.ones(30, 5).bool()}


def positive():
    return nn.Sequential(Logarithm(), *trained.mlp(2, 3, 3)), torch.rand(30, 2) + 1


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (convolutional, lambda model: setattr(model[0], "stride", (2,))),
        (convolutional, lambda model: setattr(model[0], "dilation", (9,))),
        (convolutional, lambda model: model.__setitem__(1, nn.LeakyReLU())),
        (tokens, lambda model: setattr(model, "squash", nn.SiLU())),
        (positive, lambda model: model.__setitem__(2, nn.Softsign())),
    ],
)
def test_the_same_weights_in_another_function_are_refused(make, change, tmp_path):
    (model, x), path = make(), tmp_path / "posterior"
    trained.fit_fixed(model, (x, torch.arange(30) % 3)).save(path)
    linlap.load(path, copy.deepcopy(model)).save(path)  # the signature outlives a second save
    change(model)
    with pytest.raises(ValueError, match="another function"):
        linlap.load(path, model)


def test_the_probe_does_not_depend_on_the_data(tmp_path):
    model, x = convolutional()
    records = []
    for inputs in (x, 3 * x.flip(0)):
        trained.fit_fixed(model, (inputs, torch.arange(30) % 3)).save(tmp_path / "posterior")
        records.append(storage.read(tmp_path / "posterior", "posterior", 99)[1]["signature"])
    assert records[0] == records[1] is not None
