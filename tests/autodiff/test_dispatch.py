"""A Jacobian says which way it takes for each product, and why it takes no faster one."""

import json

import torch
from torch import nn
from torch.nn import functional as F

from linlap import models
from linlap.autodiff import forward
from linlap.autodiff.jacobian import Jacobian
from linlap.network.network import Network

import dense
from trained import Net, mlp


def linearised(model, x, weights=None):
    network = Network(model)
    network.select(weights, x)
    return Jacobian(network, x)


def take_products(jacobian, x):
    vectors, cotangents = torch.randn(2, jacobian.network.size), jacobian.outputs(x)
    rows = torch.empty(len(x), jacobian.network.size)
    jacobian.write_rows(x, cotangents, vectors[0], rows)
    jacobian.vjp(x, cotangents[None])
    return vectors, jacobian.jvp(x, vectors)


def layers(run):
    return Net(run, a=nn.Linear(4, 4), b=nn.Linear(4, 3))


def test_only_settled_products_are_listed_and_asking_runs_nothing():
    model, x, calls = models.digits_resnet(3), torch.randn(5, 1, 8, 8), []
    model.register_forward_hook(lambda *_: calls.append(None))
    jacobian = linearised(model, x)
    before = len(calls)
    assert jacobian.forward.log.lines() == {
        "forward pass": "the model's own code, folded BatchNorm"
    }
    assert len(calls) == before > 0
    take_products(jacobian, x)
    ways = json.loads(json.dumps(jacobian.forward.log.lines()))
    assert ways["rows"] == "layer by layer" and ways["J'u"] == "a backward pass"
    assert ways["J v"] == "layer by layer, vmap over vectors"


def test_a_refusal_keeps_the_reason():
    def run(net, x):
        return net.b(F.hardsigmoid(net.a(x) * net.a.weight[0]))

    x = torch.randn(5, 4)
    jacobian = linearised(layers(run), x)
    take_products(jacobian, x)
    taken, *refused = jacobian.forward.log.lines()["J v"].split("; ")
    assert taken.startswith("forward mode") and len(refused) == 2
    assert refused[1].startswith("refused double backward") and "hardsigmoid" in refused[1]
    assert jacobian.forward.log.lines()["rows"].startswith(
        "vmap over examples; refused layer by layer (Some weights are used outside"
    )


def test_ways_given_up_on_a_later_batch_are_recorded():
    def run(net, x):
        return net.b(net.a(x) if x.abs().max() < 99 else F.hardsigmoid(x * net.a.weight[0] / 200))

    model, x = layers(run), torch.randn(5, 4)
    jacobian = linearised(model, x)
    take_products(jacobian, x)
    assert "gave up" not in str(jacobian.forward.log.lines())
    vectors, found = take_products(jacobian, x + 200)
    matrix = dense.jacobian(model, list(jacobian.network.weights), x + 200)[1]
    assert dense.relative_error(found, torch.einsum("ncp,kp->knc", matrix, vectors.double())) < 1e-4
    assert (
        "gave up layer by layer on a later batch (Some weights"
        in jacobian.forward.log.lines()["rows"]
    )
    assert (
        "later batch (derivative for aten::hardsigmoid_backward"
        in jacobian.forward.log.lines()["J v"]
    )


def test_frozen_layers_say_why_they_run_again(monkeypatch):
    monkeypatch.setattr(forward, "_TRUNK_FLOPS", 0)
    model, x = mlp(4, 40, 40, 3), torch.randn(5, 4)
    assert (
        linearised(model, x, "4")
        .forward.log.lines()["forward pass"]
        .endswith(", frozen layers run once")
    )
    assert (
        "too small a part" in linearised(model, x, ["2", "4"]).forward.log.lines()["forward pass"]
    )


def test_batchnorm_is_not_folded_if_a_hook_reads_what_it_is_given():
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Flatten(), nn.Linear(6, 2))
    x = torch.randn(5, 2, 3)
    assert "folded" in linearised(model, x).forward.log.lines()["forward pass"]
    # No example shows what these do.
    hook = model[0].register_forward_hook(lambda _, args, output: output.clamp_(max=99))
    assert "folded" not in linearised(model, x).forward.log.lines()["forward pass"]
    hook.remove()
    model[1].register_forward_hook(lambda _, args, output: output + (args[0] - 99).relu())
    assert "folded" not in linearised(model, x).forward.log.lines()["forward pass"]
