"""The posterior is that of the user's own module, which is left as it was."""

import copy
import types
import warnings
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import linlap

import dense
from trained import Net, fit_fixed, mlp

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
DATA = X, torch.arange(24) % 2


def test_a_layer_reached_through_another_object_is_refused_by_name():
    outside = types.SimpleNamespace(layer=nn.Linear(3, 3))
    model = Net(lambda net, x: net.head(outside.layer(x)), body=outside.layer, head=nn.Linear(3, 2))
    with pytest.raises(ValueError, match=r"original's body\.weight"):
        fit_fixed(model, DATA)


@pytest.mark.parametrize(
    ("fault", "words"), [("outputs", "other outputs"), ("gradient", r"0\.bias")]
)
def test_a_copy_that_is_not_the_model_is_refused(fault, words):
    class Unfaithful(nn.Linear):
        is_copy = False

        def __deepcopy__(self, memo):
            other = copy.copy(self)
            other._parameters, other.is_copy = copy.deepcopy(self._parameters, memo), True
            return other

        def forward(self, x):
            bias = self.bias.detach() if self.is_copy else self.bias
            return F.linear(x, self.weight, bias) + (self.is_copy and fault == "outputs")

    with pytest.raises(ValueError, match=words):
        fit_fixed(nn.Sequential(Unfaithful(3, 4), nn.Linear(4, 2)), DATA)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_running_the_users_module_leaves_no_trace(dtype):
    def run(net, x):
        net.seen.append(len(x))
        net.last = x
        net.body[0].weight.data.clamp_(-0.3, 0.3)
        return net.body(x)

    body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    model = Net(run, body=body).to(dtype)
    for name in ("_parameters", "_buffers"):  # as in a model that an older torch pickled
        vars(body[1])[name] = OrderedDict(vars(body[1])[name])
    model.seen, model.losses = [], [body[3].weight.sum()]
    body[0].bias.requires_grad_(False)
    body[3].weight.register_hook(torch.zeros_like)
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    fit_fixed(model, DATA, weights=["body.0.bias", "body.3"])
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(
        a is b and a.grad is None for a, b in zip(model.parameters(), parameters, strict=True)
    )
    assert body[2].training and not model.seen and not hasattr(model, "last")
    assert [x.requires_grad for x in body[0].parameters()] == [True, False]
    assert not torch.autograd.grad(body[3].weight.sum(), body[3].weight)[0].any()


def test_assigning_to_data_neither_crashes_nor_changes_the_function():
    def run(net, x):
        net.gain.data = net.layer.weight.data.norm().reciprocal()
        return net.layer(x) @ net.mixing * net.gain

    frozen = nn.Parameter(torch.ones(()), requires_grad=False)
    model = Net(run, layer=nn.Linear(3, 4), mixing=nn.Parameter(torch.randn(4, 2)), gain=frozen)
    posterior = fit_fixed(model, DATA, weights=["layer.bias", "mixing"])
    matrix = dense.jacobian(model, list(posterior.prior_std), X)[1]
    expected = torch.einsum("ncp,kp->knc", matrix, dense.flat(posterior.weight_samples))
    assert dense.relative_error(posterior.predict(X).deviations, expected) < 1e-4


def test_accelerates_autocast_wrapper_is_removed(tmp_path):
    model = mlp(3, 8, 2)
    bare = fit_fixed(model, DATA)
    model._original_forward = model.forward
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    torch.testing.assert_close(fit_fixed(model, DATA).predict(X).samples, bare.predict(X).samples)
    assert model(X).dtype == torch.bfloat16


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.parametrize(
    ("middle", "is_false"),
    [
        (lambda h: h / h.norm(dim=1, keepdim=True).detach(), True),
        (Reversed.apply, True),
        (lambda h: (h - h.amax(1, keepdim=True).detach()).softmax(1), False),
        (lambda h: F.max_pool1d(h.relu().repeat(1, 2)[:, None], 2)[:, 0], False),
    ],
)
def test_a_derivative_that_is_not_the_true_one_is_warned_of(middle, is_false):
    model = Net(lambda net, x: net.b(middle(net.a(x))), a=nn.Linear(3, 6), b=nn.Linear(6, 2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit_fixed(model, DATA)
    assert any("a.weight" in str(item.message) for item in caught) == is_false


def test_normalisation_is_told_by_what_a_layer_does():
    def named(name, run, shape):
        return type(name, (Net,), {})(run, value=nn.Parameter(torch.rand(shape) + 1))

    model = nn.Sequential(
        nn.Linear(3, 4),
        named(
            "Steady", lambda net, x: net.value * x * (x.square().mean(1, True) + 1e-5).rsqrt(), 4
        ),
        named("NormScale", lambda net, x: net.value * x, 4),
        named("NormHead", lambda net, x: F.normalize(x) @ F.normalize(net.value).T, (2, 4)),
    )
    assert list(fit_fixed(model, DATA).prior_std) == ["0.weight", "0.bias", "2.value", "3.value"]


@pytest.mark.parametrize(
    ("pack", "output"),
    [
        (lambda a, b: {"logits": a, "own": b}, "own"),
        (lambda a, b: types.SimpleNamespace(first=a, own=b), "own"),
        (lambda a, b: (a, b), -1),
        (lambda a, b: (a, [b / 2]), lambda result: 2 * result[1][0]),
    ],
)
def test_output_picks_the_logits_and_is_saved_or_asked_for(pack, output, tmp_path):
    bare = mlp(3, 4, 2)
    model = Net(lambda net, x: pack(x, net.net(x)), net=bare)
    fit_fixed(model, DATA, output=output).save(tmp_path / "posterior")
    if callable(output):
        with pytest.raises(ValueError, match=r"Give it again.*output="):
            linlap.load(tmp_path / "posterior", model)
    loaded = linlap.load(tmp_path / "posterior", model, output=output if callable(output) else None)
    expected = fit_fixed(bare, DATA).predict(X).probs
    torch.testing.assert_close(loaded.predict(X).probs, expected)
    torch.testing.assert_close(loaded.module()(X)["probs"], expected)
    with pytest.raises(ValueError, match="output='other' picks nothing"):
        fit_fixed(model, DATA, output="other")


def test_units_that_sit_on_a_kink_are_no_false_derivative(recwarn):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    with torch.no_grad():
        model[0].bias[:2] = 1e-8  # as over an image's blank background
    x = nn.functional.pad(torch.rand(20, 1, 2, 2), [3] * 4)
    linlap.fit(model, (x, torch.arange(20) % 3), "classification", prior_precision=1.0, n_samples=2)
    assert not [found for found in recwarn if "Autograd" in str(found.message)]
