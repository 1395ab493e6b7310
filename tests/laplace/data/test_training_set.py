"""The g-prior's diagonal from a choice of rows, and the fingerprint of the data."""

import pytest
import torch
from torch import nn
from torch.utils import data

from linlap.laplace.model import diagonal

import dense
import trained

pytestmark = pytest.mark.filterwarnings("ignore:The network is near chance")


def opened(model, examples, **options):
    return trained.opened(trained.job(model), examples, **options)


def diagonal_ratios(model, x, classes):
    examples = trained.prepared(trained.job(model), (x, torch.randint(classes, (len(x),)))).data
    found = diagonal.estimate(examples, torch.ones(1), seed=0, rough=False)
    names = [name for name, _ in model.named_parameters()]
    values, counts = x.unique(dim=0, return_counts=True)
    write_out = dense.batched_jacobian if x.is_floating_point() else dense.jacobian
    logits, jacobian = write_out(model, names, values)
    exact = dense.softmax_curvature(logits, jacobian * counts.sqrt()[:, None, None]).diagonal()
    return (found / exact)[exact > 0]


def test_a_small_set_with_few_classes_has_its_exact_diagonal():
    ratios = diagonal_ratios(trained.mlp(3, 4, 2), torch.randn(50, 3), 2)
    assert (ratios - 1).abs().max() < 1e-4


@pytest.mark.parametrize("size", [60, 8000])
def test_the_diagonal_from_chosen_rows_is_close_in_every_entry(size):
    model = trained.mlp(3, 4, 12)
    model[-1].weight.data *= 6
    ratios = diagonal_ratios(model, torch.randn(size, 3), 12).log().abs()
    assert ratios.median() < 0.08
    assert ratios.max() < 0.5


def test_rare_tokens_of_an_embedding_are_not_missed():
    tokens = torch.cat([torch.randint(20, (7920,)), torch.arange(20, 100)])
    ratios = diagonal_ratios(nn.Sequential(nn.Embedding(100, 2), nn.Linear(2, 2)), tokens, 2)
    assert ratios.log().abs().max() < 0.5


def test_the_fingerprint_knows_the_examples_in_any_order_and_form():
    model, (x, y), _ = trained.blobs()
    order, weight = torch.randperm(len(x)), torch.rand(len(x))
    original = opened(model, (x, y))
    again = opened(model, zip(x[order].double().split(7), y[order].int().split(7), strict=True))
    assert again.fingerprint() == original.fingerprint()
    assert again.fingerprint(ordered=True) != original.fingerprint(ordered=True)
    weighted = opened(model, (x, y), sample_weight=weight).fingerprint()
    assert (
        opened(model, (x[order], y[order]), sample_weight=weight[order]).fingerprint() == weighted
    )

    nudged = x.clone()
    nudged[5, 2] += 1e-6
    others = [(nudged, y), (x, y[order]), (x.flip(1), y), (-x, y)]
    found = {opened(model, other).fingerprint() for other in others}
    assert len(found | {original.fingerprint(), weighted}) == 6


def test_the_fingerprint_ignores_padding():
    model = nn.Sequential(nn.Embedding(6, 3), nn.Linear(3, 2))
    sentences = [torch.randint(6, (3 + i % 7,)) for i in range(40)]

    def collate(items):
        pad = nn.utils.rnn.pad_sequence
        return pad(items, True), pad([item % 2 for item in items], True, -100)

    loaders = (iter(data.DataLoader(sentences, n, True, collate_fn=collate)) for n in (4, 5))
    assert len({opened(model, loader).fingerprint() for loader in loaders}) == 1
