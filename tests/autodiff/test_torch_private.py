"""torch's private API is used in one file, works as that file expects, and only where needed."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import linlap
from linlap import models
from linlap.network import torch_private, unfused

import dense
from trained import Net, fit_fixed, mlp


def private_uses(source):
    """Yield the private names that belong to torch, to its tensors or to its modules."""
    examples = (torch.ones(1), nn.Identity(), torch.ops.aten.add.Tensor)
    theirs = {name for x in examples for name in dir(x)} | {"_orig_mod", "shape_env"}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{x.name}".strip(".") for x in node.names]
            yield from (path for path in paths if re.match(r"torch\b.*\._[a-zA-Z]", path))
        elif isinstance(node, ast.Attribute) and re.match("_[a-zA-Z]|shape_env", node.attr):
            owner = ast.unparse(node.value)
            is_torch = re.match(r"(torch|nn|F|fx|aten|Tensor|checkpoint)\b", owner)
            if is_torch or (node.attr in theirs and owner != "self"):
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in theirs:
            yield from re.findall("^_[a-z].*", node.value)


def test_no_other_file_uses_it():
    planted = "from torch.utils._pytree import x\ntorch._C\nx._is_view()\ngetattr(x, '_buffers')"
    assert len(list(private_uses(planted))) == 4
    files = Path(linlap.__file__).parent.rglob("*.py")
    found = {file.name: list(private_uses(file.read_text(encoding="utf-8"))) for file in files}
    assert found.pop("torch_private.py")
    assert not {name: uses for name, uses in found.items() if uses}


@pytest.mark.parametrize("weights", [None, "last_layer"])
@pytest.mark.parametrize("is_resnet", [False, True])
def test_a_plain_network_calls_none_of_it(is_resnet, weights, monkeypatch):
    called = []  # since a shortcut would take an error for a refusal
    for name, function in inspect.getmembers(torch_private, inspect.isfunction):
        if name != "cpu_capabilities" or hasattr(torch.cpu, "get_capabilities"):
            monkeypatch.setattr(torch_private, name, lambda *_, f=function: called.append(f))
    model = models.digits_resnet(trained=True) if is_resnet else mlp(64, 8, 10)
    x, y = (part[:16] for part in models.digits_data()[0])
    x = x if is_resnet else x.flatten(1)
    assert fit_fixed(model, (x, y), weights=weights).predict(x).probs.isfinite().all()
    assert not called


class Listening(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.heard = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.heard.append(func)
        return func(*args, **kwargs or {})


def test_the_grad_switch_and_packing_are_what_a_mode_sees():
    with Listening() as mode, torch.no_grad():
        rnn.pack_padded_sequence(torch.ones(3, 2), [3, 1])
    assert sum(map(torch_private.is_grad_switch, mode.heard)) == 2
    assert torch_private.PACKING in [func.__name__ for func in mode.heard]


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_two_kinds_of_checkpoint_are_told_apart(reentrant):
    def inside(x):
        assert torch_private.is_reentrant_checkpoint(inspect.currentframe().f_back) == reentrant
        assert torch_private.checkpoint_drops_activations() != reentrant
        return x.sin()

    checkpoint(inside, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    assert not torch_private.checkpoint_drops_activations()


def test_arguments_are_mapped_at_any_depth():
    found = torch_private.map_arguments(float, ([torch.ones(())], {"a": torch.zeros(()), "b": "c"}))
    assert repr(found) == "([1.0], {'a': 0.0, 'b': 'c'})"


def test_a_gradient_hook_is_muted_for_a_weight_in_a_list_and_then_restored():
    model = Net(
        lambda net, x: x @ torch.cat([net.a.weight, net.a.weight.sin()]).T, a=nn.Linear(3, 1)
    )
    model.a.weight.register_hook(torch.zeros_like)
    x = torch.randn(8, 3)
    assert fit_fixed(model, (x, torch.arange(8) % 2)).effective_dimension > 0
    assert not torch.autograd.grad(model(x).sum(), model.a.weight)[0].any()


def test_a_convolution_without_tf32_is_the_same_convolution():
    x, layer = torch.randn(2, 4, 7, 6), nn.Conv2d(4, 6, 3, 2, 1, groups=2)
    options = [2, 2], [1, 1], [1, 1], False, [0, 0], 2
    found = torch_private.convolution_without_tf32(x, layer.weight, layer.bias, *options)
    assert torch.equal(found, layer(x))
    gradients = (torch.autograd.grad(y.square().sum(), layer.weight) for y in (found, layer(x)))
    torch.testing.assert_close(*gradients)


@pytest.mark.skipif(not hasattr(torch.cpu, "get_capabilities"), reason="an older torch")
def test_the_cpus_capabilities_are_the_public_ones():
    public = torch.cpu.get_capabilities()
    assert torch_private.cpu_capabilities() == {
        name: public.get(name, False) for name in ("avx512_bf16", "amx_tile")
    }


def test_an_operations_defaults_are_read():
    found = torch_private.positional_defaults(torch.ops.aten.leaky_relu.default)
    assert found == [("self", None), ("negative_slope", 0.01)]
    assert torch_private.positional_defaults(len) == []


def test_a_trace_shows_its_sizes_and_its_assumptions():
    model = Net(lambda net, x: net.norm(x) if x.shape[0] % 2 else x, norm=nn.BatchNorm1d(3)).eval()
    free = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(model, (torch.ones(5, 3),), dynamic_shapes=free)
    batch, width = program.graph.find_nodes(op="placeholder")[-1].meta["val"].shape
    symbol, example = torch_private.traced_size(batch)
    assert example == 5 and torch_private.traced_size(width) == (3, 3)
    guards = torch_private.shape_guards(batch)
    assert [all(guard.xreplace({symbol: n}) for guard in guards) for n in (7, 8)] == [True, False]


@pytest.mark.parametrize("case", ["plain", "causal", "mask", "bias", "grouped"])
def test_attention_from_public_operations_is_torchs(case):
    query, (key, value) = torch.randn(2, 4, 3, 5), torch.randn(2, 2, 4, 6, 5)
    mask = torch.rand(2, 1, 3, 6) > 0.3
    mask[0, 0, 1] = False  # a query that may see nothing
    options = {
        "causal": {"is_causal": True, "scale": 0.7},
        "mask": {"attn_mask": mask},
        "bias": {"attn_mask": (mask * torch.rand(6)).log()},
        "grouped": {"enable_gqa": True},
    }.get(case, {})
    inputs = query.requires_grad_(), *(x[:, :2] if case == "grouped" else x for x in (key, value))
    found, expected = (
        f(*inputs, **options) for f in (unfused.attention, F.scaled_dot_product_attention)
    )
    assert dense.relative_error(found.detach(), expected.detach()) < 1e-5
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), query) for y in (found, expected)))
