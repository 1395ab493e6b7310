"""The shortcuts for affine layers give the dense Jacobian, or stand aside."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import linlap
from linlap import models
from linlap.autodiff import dispatch, layerwise
from linlap.autodiff import forward as forwards
from linlap.autodiff import jacobian as jacobians
from linlap.laplace.ggn import factored_rows
from linlap.laplace.ggn.dense_rows import RowRequest
from linlap.network import affine
from linlap.network.network import Network

import dense
import trained


class Custom(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.layers, self._forward = nn.ModuleDict(layers), forward

    def forward(self, x):
        return self._forward(x, **self.layers)


def convolutions():
    model = nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), padding=(1, 0)),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 6, 2, dilation=2, groups=2, bias=False),
        nn.Tanh(),
        nn.Conv2d(6, 12, 3, stride=2, padding=1),
        nn.BatchNorm2d(12),
        nn.Flatten(),
        nn.Linear(72, 3),
    )
    for norm in (model[1], model[6]):
        norm.running_var.uniform_(0.3, 3)
        norm.running_mean.normal_()
    return model, (2, 7, 7)


def tied():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return Custom(
        lambda x, a, b, unused: a(b(a(x).tanh()).tanh()), a=first, b=second, unused=nn.Linear(2, 2)
    ), (4,)


def pruned():
    model = trained.mlp(4, 5, 3)
    with torch.no_grad():
        prune.random_unstructured(model[0], "weight", 0.5)
    return model, (4,)


def with_layer(forward, shape=(4,)):
    return lambda: (Custom(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 3)), shape)


def other_convolutions():
    return nn.Sequential(
        nn.Conv3d(2, 3, (1, 2, 3), padding="same"),
        nn.Flatten(3),
        nn.ConvTranspose2d(3, 4, 2, stride=2, output_padding=1),
        nn.Conv2d(4, 2, 3, 3, 1, padding_mode="reflect"),
        nn.Flatten(2),
        nn.Conv1d(2, 12, 3, stride=2, dilation=2, padding="valid"),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(12, 2),
    ), (2, 2, 2, 3)


def transposed(x, a, b):
    return b(torch.addmm(a.bias, x.view(-1, 4), a.weight).view_as(x).relu_()).mean(1)


# Each with whether its rows can be formed layer by layer.
CASES = {
    "convolutions": (convolutions, True),
    "other convolutions": (other_convolutions, True),
    "resnet": (lambda: (models.digits_resnet(3), (1, 8, 8)), True),
    "tied and unused": (tied, True),
    "pruned": (pruned, False),
    "sequence": (with_layer(lambda x, a, b: b(a(x).relu_()).mean(1), (5, 4)), True),
    "as in GPT-2": (with_layer(transposed, (5, 4)), True),
    "time first": (
        with_layer(lambda x, a, b: b(a(x.transpose(0, 1)).tanh()).mean(0), (3, 4)),
        False,
    ),
    "shared by the batch": (with_layer(lambda x, a, b: b(x * a(x.new_ones(3, 4)).sum(0))), False),
    "faint other use": (with_layer(lambda x, a, b: b(a(x) + 1e-3 * (x * a.weight[0]))), False),
    "no second derivative": (with_layer(lambda x, a, b: b(F.hardsigmoid(a(x)))), True),
    "wide": (lambda: (trained.mlp(70, 60, 3), (70,)), True),
}


def linearised(model, x, weights=None):
    network = Network(model)
    network.select(weights, x)
    return jacobians.Jacobian(network, x)


def errors(jacobian, model, x, dtype=None):
    """Return those of shared rows, of J v by forward and by reverse mode, and of J'u."""
    network, examples = jacobian.network, torch.tensor([0, 0, 0, 2, 3, 3, 6])
    matrix = dense.jacobian(model, list(network.weights), x)[1]
    cotangents, scale = torch.randn(matrix.shape[:2]).to(x), torch.rand(network.size).to(x)
    rows = torch.full((7, network.size), math.nan, dtype=dtype or x.dtype)
    jacobian.write_rows(x, cotangents, scale, rows, examples)
    vectors = torch.randn(2 * matrix.shape[1], network.size).to(x)
    products = torch.einsum("ncp,kp->knc", matrix, vectors.double())
    product, vjp = jacobian.jvp_and_vjp(x, vectors[0], dtype=dtype)
    pairs = [
        (rows, torch.einsum("nc,ncp->np", cotangents.double(), matrix[examples]) * scale),
        (jacobian.jvp(x, vectors[:2], dtype), products[:2]),
        (jacobian.jvp(x, vectors, dtype), products),
        (product, products[0]),
        (vjp(cotangents), cotangents.double().flatten() @ matrix.flatten(0, 1)),
    ]
    return [dense.relative_error(*pair) for pair in pairs]


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("weights", "as_if_large"), [(None, False), (None, True), ("*bias", True)])
def test_rows_and_products_are_the_dense_ones(case, weights, as_if_large, monkeypatch):
    if as_if_large:
        monkeypatch.setitem(jacobians._LOOP_FLOPS, "cpu", 0)
        monkeypatch.setitem(layerwise._PIECE, "cpu", 200)
        monkeypatch.setattr(forwards, "_HEAVY_FLOPS", 0)
        monkeypatch.setattr(jacobians, "WIDE_WEIGHT", 0)
        monkeypatch.setattr(affine.Convolution, "_is_wide", lambda self, *_: self.has_patches)
    build, by_layer = CASES[case]
    model, shape = build()
    x = torch.randn(7, *shape).double()
    jacobian = linearised(model.double(), x, weights)
    assert max(errors(jacobian, model, x)) < 1e-9
    if weights is None:
        assert (jacobian.dispatch.layerwise is not None) == by_layer
        assert jacobian.dispatch.own_layers == (case != "no second derivative")


def test_a_weight_that_later_examples_use_in_another_way():
    def forward(x, a, b):
        return b(a(x) if x.abs().max() < 99 else (x * a.weight[0]).sin())

    model, x = with_layer(forward)()[0].double(), torch.randn(7, 4).double()
    jacobian = linearised(model, x)
    assert jacobian.dispatch.layerwise is not None
    assert max(errors(jacobian, model, x + 200)) < 1e-9


def block_errors(jacobian, model, x, dtype=None):
    """Return those of a factored block's two products, and of its Gram matrix."""
    network, examples = jacobian.network, torch.tensor([0, 0, 0, 2, 3, 3, 6])
    matrix = dense.jacobian(model, list(network.weights), x)[1]
    cotangents, scale = torch.randn(matrix.shape[:2]).to(x), torch.rand(network.size).to(x)
    rows = torch.einsum("nc,ncp->np", cotangents.double(), matrix[examples]) * scale
    factoring = factored_rows.choose(jacobian, 2)
    writer = factored_rows.FactoredWriter(jacobian, factoring, scale, 9, dtype or x.dtype)
    for parts in ([slice(0, 7)], [slice(0, 2), slice(2, 7)]):  # the second reuses the memory
        for part in parts:
            writer.write(RowRequest(None, x, cotangents[part], examples[part]), part.start)
        block = writer.block(examples, x.new_zeros(2, 7), None, None)
    vectors, values = torch.randn(2, network.size).to(x), torch.randn(2, 7).to(x)
    moved = vectors.clone()
    block.add_rmatvec(moved, values)
    pairs = [
        (block.matvec(vectors), vectors.double() @ rows.T),
        (moved - vectors, values.double() @ rows),
        (block.gram(), rows @ rows.T),
    ]
    return [dense.relative_error(*pair) for pair in pairs]


@pytest.fixture
def factored(monkeypatch):
    for name, value in trained.ALWAYS_FACTORED.items():
        monkeypatch.setattr(factored_rows, name, value)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("case", CASES)
def test_factored_rows_are_the_dense_ones(case, factored, monkeypatch):
    monkeypatch.setattr(factored_rows, "_SKETCH_GROUPS", 1)
    monkeypatch.setattr(forwards, "_HEAVY_FLOPS", 0)
    build, by_layer = CASES[case]
    model, shape = build()
    x = torch.randn(7, *shape).double()
    jacobian = linearised(model.double(), x)
    jacobian._working = 6 * jacobian.example_bytes  # three rows to a call
    if by_layer:
        assert max(block_errors(jacobian, model, x)) < 1e-9
    else:
        assert factored_rows.choose(jacobian, 2) is None


def test_a_sketch_estimates_the_gram_matrix_and_leaves_the_products_alone(factored):
    model, x = trained.mlp(300, 200, 3), torch.randn(7, 300)
    *products, gram = block_errors(linearised(model, x), model, x)
    assert max(products) < 1e-5 < gram < 0.25
    assert 1e-4 < max(block_errors(linearised(model, x), model, x, torch.bfloat16)[:2]) < 0.015


def test_factored_blocks_take_rows_that_have_no_factors(factored, monkeypatch):
    def forward(x, a, b):
        return b(a(x) if x.abs().max() < 99 else (x * a.weight[0]).sin())

    monkeypatch.setattr(factored_rows, "_SKETCH_GROUPS", 1)
    monkeypatch.setattr(factored_rows, "_WHOLE_ROWS", 2)
    model, x = with_layer(forward)()[0].double(), torch.randn(7, 4).double()
    jacobian = linearised(model, x)
    assert max(block_errors(jacobian, model, x + 200)) < 1e-9


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_wide_convolution_gives_torchs_values_in_torchs_layout(layout):
    layer = nn.Conv2d(300, 400, 3, 2, 1)
    x = torch.randn(2, 300, 3, 4).contiguous(memory_format=layout)
    operation = affine.recognise(F.conv2d, (x, layer.weight, layer.bias, 2, 1), {})[0]
    assert operation._is_wide(x, layer.weight)
    found, expected = operation(x, layer.weight, layer.bias), layer(x)
    torch.testing.assert_close(found, expected)
    assert found.stride() == expected.stride()


def test_bfloat16_is_used_where_it_pays_and_keeps_two_digits(monkeypatch):
    model, x = models.digits_resnet(trained=True).eval(), models.digits_data()[0][0][:7]
    monkeypatch.setattr(dispatch, "has_bfloat16", lambda device: True)
    assert linearised(model, x).dispatch.fast_dtype == torch.float32  # too small
    monkeypatch.setattr(forwards, "_HEAVY_FLOPS", 0)
    jacobian = linearised(model, x)
    assert jacobian.dispatch.fast_dtype == torch.bfloat16
    assert all(1e-4 < error < 0.015 for error in errors(jacobian, model, x, torch.bfloat16))
    assert (
        linearised(copy.deepcopy(model).double(), x.double()).dispatch.fast_dtype == torch.float64
    )

    monkeypatch.setattr(jacobians, "_ROUNDING_FLOPS", 0)
    vectors = torch.randn(2, jacobian.network.size)
    assert torch.equal(jacobian.predict(x, vectors)[1], jacobian.jvp(x, vectors, torch.bfloat16))
    assert torch.equal(jacobian.predict(x, vectors, False)[1], jacobian.jvp(x, vectors))

    monkeypatch.setattr(dispatch, "has_bfloat16", lambda device: False)
    assert linearised(model, x).dispatch.fast_dtype == torch.float32


def test_bfloat16_is_refused_where_large_terms_cancel(monkeypatch):
    monkeypatch.setattr(dispatch, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(forwards, "_HEAVY_FLOPS", 0)
    model = with_layer(lambda x, a, b: b(a(x + 100) - a(100 + 0 * x)))()[0]
    assert linearised(model, torch.randn(4, 4)).dispatch.fast_dtype == torch.float32


def test_approximate_predictions_are_near_the_dense_linearisation():
    model, train, (x, _) = trained.digits()
    posterior = trained.fit_fixed(model, (train[0][:50], train[1][:50]))
    matrix = dense.batched_jacobian(model, list(posterior.weight_samples), x[:40])[1]
    expected = torch.einsum("ncp,kp->knc", matrix, dense.flat(posterior.weight_samples))
    found = posterior.predict(x[:40], approximate=True)
    assert 1e-5 < dense.relative_error(found.deviations, expected) < 0.03
    assert torch.equal(found.mean, posterior.predict(x[:40]).mean)


def test_an_approximation_that_rounding_spoils_is_refused():
    model, (x, y), _ = trained.diabetes()
    offset = nn.Sequential(copy.deepcopy(model), Custom(lambda outputs: outputs + 1e5))
    posterior = linlap.fit(
        offset,
        (x, y + 1e5),
        "regression",
        prior_precision=1,
        noise_std=1,
        n_samples=4,
        progress=False,
    )
    with pytest.raises(ValueError, match=r"Finite differences are .* off"):
        posterior.predict(x, approximate=True)


def test_merged_products_keep_three_digits_whatever_the_samples_scale(monkeypatch):
    monkeypatch.setattr(dispatch, "has_bfloat16", lambda device: False)
    monkeypatch.setattr(jacobians, "_ROUNDING_FLOPS", 0)
    monkeypatch.setitem(jacobians._LOOP_FLOPS, "cpu", 0)
    model, x = models.digits_resnet(trained=True).eval(), models.digits_data()[0][0][:7]
    model.bn1.bias.data[0] = -1e3  # a dead channel, whose weights a posterior leaves very wide
    jacobian = linearised(model, x)
    vectors = torch.randn(4, jacobian.network.size) * torch.tensor([[1e-6], [1e4], [1], [0]])
    jacobian.network.unflatten(vectors[2])["layer1.0.conv1.weight"][:, 0] *= 1e4
    matrix = dense.jacobian(model, list(jacobian.network.weights), x)[1]
    expected = torch.einsum("ncp,kp->knc", matrix, vectors.double())
    found, exact = (jacobian.predict(x, vectors, choice)[1] for choice in (None, False))
    for index in range(3):
        assert 1e-5 < dense.relative_error(found[index], expected[index]) < 3e-3
        assert dense.relative_error(exact[index], expected[index]) < 1e-5
    assert not found[3].any()


@pytest.mark.parametrize("shape", [(120,), (1, 120)])
def test_reverse_products_of_examples_with_unequal_numbers_of_rows(shape):
    model = nn.Sequential(nn.Linear(120, 100), nn.Tanh(), nn.Flatten(), nn.Linear(100, 3)).double()
    x, examples = torch.randn(7, *shape).double(), torch.tensor([0, 2, 2, 2, 3, 3, 6])
    jacobian = linearised(model, x)
    matrix = dense.jacobian(model, list(jacobian.network.weights), x)[1]
    cotangents, vectors = torch.randn(7, 3).double(), torch.randn(5, matrix.shape[2]).double()
    found = jacobian.dispatch.layerwise.jvp(x, examples, cotangents, vectors, x.dtype)
    expected = torch.einsum("nc,ncp,kp->kn", cotangents, matrix[examples], vectors)
    assert dense.relative_error(found, expected) < 1e-12
