"""Rows of several batches in one call."""

import torch

from linlap.laplace.ggn.dense_rows import RowRequest, merged


def request(first, examples, width=3, **others):
    ids = torch.arange(first, first + len(examples))
    inputs = {"x": torch.randn(6, width), **others}
    return RowRequest(ids, inputs, torch.randn(len(examples), 2), torch.tensor(examples))


def rows(requests):
    return [
        (int(name), each.inputs["x"][example].tolist(), cotangent.tolist())
        for each in requests
        for name, example, cotangent in zip(each.ids, each.examples, each.cotangents, strict=True)
    ]


def test_few_rows_share_a_call_and_keep_their_order():
    picks = [[1, 1, 4], [0], [2, 2], [0, 1, 2, 3, 4, 5, 5], [3], [5]]
    given = [request(10 * number, examples) for number, examples in enumerate(picks)]
    found = list(merged(given, lambda _: 6))
    assert list(map(len, found)) == [6, 7, 2]
    assert rows(found) == rows(given)
    assert found[0].examples.tolist() == [0, 0, 2, 3, 4, 4]  # repeats still share a forward pass


def test_batches_that_differ_in_shape_or_in_a_setting_stay_apart():
    given = [request(0, [0]), request(1, [1], 4), request(2, [2], 4, causal=True)]
    given += [request(3, [3], 4, causal=False), request(4, [4], 4, causal=False)]
    found = list(merged(given, lambda _: 6))
    assert list(map(len, found)) == [1, 1, 1, 2]
    assert rows(found) == rows(given)
