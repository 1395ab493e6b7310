"""Each form of data gives the posterior that the same examples give as two tensors."""

from collections import UserDict

import pytest
import torch
from torch import nn
from torch.utils import data

import linlap

import trained
from trained import fit_fixed

pytestmark = pytest.mark.usefixtures("rough_joint_scores")


class Stream(data.IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return ((self.x[i], self.y[i]) for i in torch.randperm(len(self.x)))


def padded(x, y):
    """The examples, followed by others that a sampler or a subset must leave out."""
    return data.TensorDataset(torch.cat([x, x + 5]), torch.cat([y, y]))


FORMS = {
    "numpy": lambda x, y: (x.double().numpy(), y.int().numpy()),
    "list of labels": lambda x, y: [x, y.tolist()],
    "dataset": data.TensorDataset,
    "list of examples": lambda x, y: list(zip(x, y.tolist(), strict=True)),
    "list of batches": lambda x, y: list(zip(x.split(48), y.split(48), strict=True)),
    "generator": lambda x, y: zip(x.split(7), y.split(7), strict=True),
    "shuffled, drop_last": lambda x, y: data.DataLoader(
        data.TensorDataset(x, y), 50, True, drop_last=True
    ),
    "workers": lambda x, y: data.DataLoader(data.TensorDataset(x, y), 8, num_workers=1),
    "extra items": lambda x, y: data.DataLoader(
        [(a, b, "name", 3) for a, b in zip(x, y, strict=True)], 8
    ),
    "subset": lambda x, y: data.Subset(padded(x, y), range(len(x))),
    "sampler": lambda x, y: data.DataLoader(
        padded(x, y), 8, sampler=data.SubsetRandomSampler(range(len(x)))
    ),
    "batch sampler": lambda x, y: data.DataLoader(
        padded(x, y), batch_sampler=torch.arange(len(x)).view(-1, 8).tolist()
    ),
    "weighted sampler": lambda x, y: data.DataLoader(
        data.TensorDataset(x, y), 8, sampler=data.WeightedRandomSampler(y + 1.0, 500)
    ),
    "iterable dataset": Stream,
    "loader of an iterable": lambda x, y: data.DataLoader(Stream(x, y), 10),
    "dicts": lambda x, y: [
        {"input": a, "label": b, "id": "text"} for a, b in zip(x, y, strict=True)
    ],
    "dict of tensors": lambda x, y: UserDict(input=x, labels=y, index=torch.arange(len(x))),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_example_counts_once(form):
    model, train, _ = trained.blobs()
    expected = fit_fixed(model, train)
    found = fit_fixed(model, FORMS[form](*train))
    assert found.effective_dimension == pytest.approx(expected.effective_dimension, rel=1e-5)
    scores = [linlap.evaluate(expected, d, progress=False) for d in (train, FORMS[form](*train))]
    assert scores[1].n_examples == 96
    assert scores[1].linlap["nll"] == pytest.approx(scores[0].linlap["nll"], rel=1e-5)


def test_dual_solver_converges_on_a_shuffling_stream():
    model, train, _ = trained.blobs()
    found = trained.fit(model, Stream(*train), solver="dual", n_samples=128)
    assert found.prior_precision == pytest.approx(
        trained.blobs_posterior().prior_precision, rel=0.25
    )


class TwoArguments(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, left, right):
        return {"logits": self.net(torch.cat([left, right], 1)), "hidden": left}


class OneContainer(TwoArguments):
    def forward(self, batch):
        parts = [batch["left"], batch["right"]] if isinstance(batch, dict) else batch
        return self.net(torch.cat(parts, 1)), None


@pytest.mark.parametrize("wrapper", [TwoArguments, OneContainer])
@pytest.mark.parametrize(
    "pack", [tuple, list, lambda parts: dict(zip(["left", "right"], parts, strict=True))]
)
def test_several_inputs(wrapper, pack):
    model, (x, y), _ = trained.blobs()
    inputs = pack(x.split([1, 3], 1))
    found = fit_fixed(wrapper(model), (inputs, y)).predict(inputs)
    torch.testing.assert_close(found.samples, fit_fixed(model, (x, y)).predict(x).samples)


def test_several_inputs_side_by_side_in_a_dataset():
    model, (x, y), _ = trained.blobs()
    found = fit_fixed(TwoArguments(model), data.TensorDataset(*x.split([1, 3], 1), y))
    assert found.effective_dimension == pytest.approx(fit_fixed(model, (x, y)).effective_dimension)


@pytest.mark.filterwarnings("ignore:The network is near chance")
@pytest.mark.parametrize("solver", ["dual", "sgd"])
def test_padding_that_depends_on_the_batch(solver):
    model = nn.Sequential(nn.Embedding(6, 3), nn.Tanh(), nn.Linear(3, 2))
    sentences = [torch.randint(6, (1 + i % 11,)) for i in range(70)]

    def collate(items):
        pad = nn.utils.rnn.pad_sequence
        return pad(items, True), pad([item % 2 for item in items], True, -100)

    loader = data.DataLoader(sentences, 4, shuffle=True, collate_fn=collate)
    options = {"likelihood": linlap.likelihoods.Categorical(class_axis=-1), "tolerance": 1e-3}
    tokens = torch.cat(sentences)
    exact = fit_fixed(model, loader, **options)
    assert exact.effective_dimension == pytest.approx(
        fit_fixed(model, (tokens, tokens % 2)).effective_dimension, rel=1e-4
    )
    found = fit_fixed(model, loader, solver=solver, **options)
    torch.testing.assert_close(found.weight_samples, exact.weight_samples, atol=5e-3, rtol=0)
