"""Forward-mode rules for the core ATen operations, with k tangents stacked on a first axis.

torch's own forward mode cannot be traced with a free batch size. These rules are ordinary tensor
operations, so they go wherever the network goes. Each takes the operation, its result y, the
tangents d of its arguments (None for zero), and the arguments.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
# Operations whose results do not change with their arguments' values, almost everywhere.
CONSTANT = {"detach", "full_like", "empty_like", "zeros_like", "ones_like"}
CONSTANT |= {"sign", "floor", "ceil", "round", "trunc"}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _like(t: Any, y: Tensor) -> Any:
    """Broadcast tangents to y's shape."""
    if t is None:
        return None
    for _ in range(y.ndim + 1 - t.ndim):
        t = t.unsqueeze(1)
    return t.expand(-1, *y.shape)


def _total(y: Tensor, *terms: tuple[Any, Any]) -> Tensor:
    """Return the sum of tangents times factors, which may be functions that give them."""
    total: Any = None
    for t, factor in terms:
        if t is not None:
            factor = factor() if callable(factor) else factor
            t = _like(t, y) if isinstance(factor, int) and factor == 1 else _like(t, y) * factor
            total = t if total is None else total + t
    return total


def _filled(ds: Sequence[Any], xs: Sequence[Tensor]) -> list[Tensor]:
    """Return the tangents with zeros in place of None."""
    some = next(t for t in ds if t is not None)
    pairs = zip(ds, xs, strict=True)
    return [some.new_zeros(some.shape[0], *x.shape) if t is None else t for t, x in pairs]


def _shifted(dim: Any, x: Tensor) -> Any:
    """Return where an axis of x, or a list of them, is in its tangents. No axes mean all."""
    if isinstance(dim, int):
        return dim % x.ndim + 1
    return [axis % x.ndim + 1 for axis in dim or range(x.ndim)]


_SLOPES: dict[str, Callable[..., Any]] = {
    "neg": lambda y, x: -1,
    "abs": lambda y, x: x.sign(),
    "relu": lambda y, x: y.sign(),
    "leaky_relu": lambda y, x, slope: (x > 0).to(y.dtype) * (1 - slope) + slope,
    "elu": lambda y, x, alpha, scale, rate: torch.where(x > 0, scale, rate * (y + alpha * scale)),
    "hardtanh": lambda y, x, low, high: ((x > low) & (x < high)).to(y.dtype),
    "sigmoid": lambda y, x: y * (1 - y),
    "tanh": lambda y, x: 1 - y * y,
    "exp": lambda y, x: y,
    "expm1": lambda y, x: y + 1,
    "log": lambda y, x: 1 / x,
    "log1p": lambda y, x: 1 / (1 + x),
    "sqrt": lambda y, x: 0.5 / y,
    "rsqrt": lambda y, x: -0.5 * y * y * y,
    "reciprocal": lambda y, x: -y * y,
    "sin": lambda y, x: x.cos(),
    "cos": lambda y, x: -x.sin(),
    "atan": lambda y, x: 1 / (1 + x * x),
    "erf": lambda y, x: (-x * x).exp() * (2 / math.sqrt(math.pi)),
}
for _name, _slope in _SLOPES.items():
    RULES[_name] = lambda op, y, d, *args, slope=_slope: d[0] * slope(y, *args)


@_rule("gelu")
def _gelu(op: Any, y: Tensor, d: Any, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        density = (-0.5 * x * x).exp() / math.sqrt(2 * math.pi)
        return d[0] * (0.5 + 0.5 * (x / math.sqrt(2)).erf() + x * density)
    scale, cubic = math.sqrt(2 / math.pi), 0.044715  # Hendrycks and Gimpel's approximation
    inner = (scale * x * (1 + cubic * x * x)).tanh()
    return d[0] * (0.5 * (1 + inner + x * (1 - inner * inner) * scale * (1 + 3 * cubic * x * x)))


@_rule("add sub")
def _add(op: Any, y: Tensor, d: Any, a: Any, b: Any, alpha: float = 1) -> Tensor:
    return _total(y, (d[0], 1), (d[1], -alpha if op.__name__.startswith("sub") else alpha))


@_rule("mul")
def _multiply(op: Any, y: Tensor, d: Any, a: Any, b: Any) -> Tensor:
    return _total(y, (d[0], b), (d[1], a))


@_rule("div.Tensor div.Scalar")
def _divide(op: Any, y: Tensor, d: Any, a: Any, b: Any) -> Tensor:
    return _total(y, (d[0], 1), (d[1], lambda: -y)) / b


@_rule("pow")
def _power(op: Any, y: Tensor, d: Any, a: Any, b: Any) -> Tensor:
    return _total(y, (d[0], lambda: b * a ** (b - 1)), (d[1], lambda: (a + 0 * y).log() * y))


@_rule("where.self")
def _where(op: Any, y: Tensor, d: Any, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if_true, if_false = (0.0 if t is None else _like(t, y) for t in d[1:])
    return torch.where(condition, if_true, if_false)


@_rule("clamp maximum minimum")
def _choose(op: Any, y: Tensor, d: Any, *args: Any) -> Tensor:
    """The result is one of the arguments, and the first of those that tie."""
    result: Any = 0.0
    for t, x in reversed(list(zip(d, args, strict=True))):
        if t is not None:
            result = torch.where(y == x, _like(t, y), result)
    return result


@_rule("alias clone _to_copy expand")
def _same(op: Any, y: Tensor, d: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _like(d[0], y).to(y.dtype)


@_rule("copy")
def _copy(op: Any, y: Tensor, d: Any, x: Tensor, source: Tensor, *args: Any) -> Tensor:
    return _like(_filled(d[:2], (x, source))[1], y)


@_rule("reshape squeeze unsqueeze")
def _reshape(op: Any, y: Tensor, d: Any, *args: Any) -> Tensor:
    return d[0].reshape(d[0].shape[0], *y.shape)


@_rule("repeat")
def _repeat(op: Any, y: Tensor, d: Any, x: Tensor, counts: list[int]) -> Tensor:
    return d[0].reshape(d[0].shape[0], *[1] * (y.ndim - x.ndim), *x.shape).repeat(1, *counts)


@_rule("select slice unfold index_select cumsum flip sum mean")
def _along(op: Any, y: Tensor, d: Any, x: Tensor, dim: Any = None, *args: Any, **kw: Any) -> Tensor:
    if op.__name__ in ("sum.default", "mean.default"):
        return op.overloadpacket(d[0], _shifted(None, x))
    return op(d[0], _shifted(dim, x), *args)


@_rule("permute")
def _permute(op: Any, y: Tensor, d: Any, x: Tensor, order: list[int]) -> Tensor:
    return op(d[0], [0, *_shifted(order, x)])


@_rule("split_with_sizes")
def _split(op: Any, y: Any, d: Any, x: Tensor, sizes: list[int], dim: int) -> Any:
    return op(d[0], sizes, _shifted(dim, x))


@_rule("cat")
def _join(op: Any, y: Tensor, d: Any, xs: list[Tensor], dim: int) -> Tensor:
    # An empty tensor with one axis may stand in any list.
    return op([t for t in _filled(d[0], xs) if t.ndim > y.ndim], _shifted(dim, y))


@_rule("slice_scatter select_scatter")
def _insert(op: Any, y: Tensor, d: Any, x: Tensor, part: Tensor, dim: int, *args: Any) -> Tensor:
    return op(*_filled(d[:2], (x, part)), _shifted(dim, x), *args)


@_rule("index")
def _index(op: Any, y: Tensor, d: Any, x: Tensor, indices: list[Any]) -> Tensor:
    # Indexing may reorder the axes before the last index, and never those after it.
    return op(d[0].movedim(0, -1), indices).movedim(-1, 0)


def _gathered(t: Tensor, dim: int, index: Tensor) -> Tensor:
    return t.gather(_shifted(dim, index), index.expand(t.shape[0], *index.shape))


@_rule("gather")
def _gather(op: Any, y: Tensor, d: Any, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _gathered(d[0], dim, index)


@_rule("sort.default topk")
def _ranked(op: Any, y: Any, d: Any, x: Tensor, *args: Any) -> Any:
    return _gathered(d[0], args[1] if op.__name__.startswith("topk") else args[0], y[1]), None


@_rule("max.dim min.dim")
def _extreme(op: Any, y: Any, d: Any, x: Tensor, dim: int, keep: bool) -> Any:
    t = _gathered(d[0], dim, y[1] if keep else y[1].unsqueeze(dim))
    return t.reshape(t.shape[0], *y[0].shape), None


@_rule("amax amin")
def _extremes(op: Any, y: Tensor, d: Any, x: Tensor, dims: list[int], keep: bool) -> Tensor:
    chosen = (x == op(x, dims, True)).to(x.dtype)
    return (d[0] * (chosen / chosen.sum(dims, True))).sum(_shifted(dims, x), keep)


@_rule("max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d")
def _max_pool(op: Any, y: Any, d: Any, *args: Any) -> Any:
    axes = -3 if "3d" in op.__name__ else -2
    t = _gathered(d[0].flatten(axes), -1, y[1].flatten(axes))
    return t.reshape(t.shape[0], *y[0].shape), None


@_rule(
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d upsample_nearest2d "
    "upsample_bilinear2d upsample_bicubic2d reflection_pad1d reflection_pad2d replication_pad2d"
)
def _each_image(op: Any, y: Tensor, d: Any, x: Tensor, *args: Any) -> Tensor:
    return op(d[0].flatten(0, 1), *args).reshape(d[0].shape[0], *y.shape)


@_rule("constant_pad_nd")
def _pad(op: Any, y: Tensor, d: Any, x: Tensor, widths: list[int], value: float) -> Tensor:
    return op(d[0], widths, 0.0)


@_rule("embedding")
def _embed(op: Any, y: Tensor, d: Any, table: Tensor, ids: Tensor, padding: int, *args: Any) -> Any:
    return d[0][:, ids] * (ids != padding).unsqueeze(-1).to(y.dtype)


@_rule("mm bmm")
def _product(op: Any, y: Tensor, d: Any, a: Tensor, b: Tensor) -> Tensor:
    left, right = (None if d[0] is None else d[0] @ b), (None if d[1] is None else a @ d[1])
    return _total(y, (left, 1), (right, 1))


@_rule("addmm")
def _add_product(op: Any, y: Tensor, d: Any, *args: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    return _total(y, (d[0], beta), (_product(op, y, d[1:], *args[1:]), alpha))


@_rule("linear")
def _linear(op: Any, y: Tensor, d: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    upstream = None if d[0] is None else F.linear(d[0], weight)
    if d[1] is None:
        return _total(y, (upstream, 1), (d[2], 1))
    own = F.linear(x, d[1].flatten(0, 1), None if d[2] is None else d[2].flatten())
    return _total(y, (upstream, 1), (own.unflatten(-1, d[1].shape[:2]).movedim(-2, 0), 1))


@_rule("convolution")
def _convolve(op: Any, y: Tensor, d: Any, x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> Any:
    """The tangents of the input make a larger batch, and those of the kernel more channels."""
    transposed, groups = rest[3], rest[5]
    k = next(t for t in d if t is not None).shape[0]
    own, shift = None, d[2]
    if d[1] is not None:
        if transposed:
            kernels = d[1].transpose(0, 1).flatten(1, 2)
        else:
            kernels = d[1].unflatten(1, (groups, -1)).transpose(0, 1).flatten(0, 2)
        if shift is not None:
            shift = shift.unflatten(1, (groups, -1)).transpose(0, 1).flatten()
        own = op(x, kernels, shift, *rest).unflatten(1, (groups, k, -1)).movedim(2, 0).flatten(2, 3)
    elif shift is not None:
        own = _like(shift.reshape(k, -1, *[1] * (y.ndim - 2)), y)
    if d[0] is None:
        return own
    upstream = op(d[0].flatten(0, 1), weight, None, *rest).reshape(k, *y.shape)
    return upstream if own is None else upstream + own


@_rule("_softmax")
def _softmax(op: Any, y: Tensor, d: Any, x: Tensor, dim: int, *args: Any) -> Tensor:
    weighted = d[0] * y
    return weighted - y * weighted.sum(_shifted(dim, x), keepdim=True)


@_rule("_log_softmax")
def _log_softmax(op: Any, y: Tensor, d: Any, x: Tensor, dim: int, *args: Any) -> Tensor:
    return d[0] - (d[0] * y.exp()).sum(_shifted(dim, x), keepdim=True)


@_rule("var.correction")
def _variance(op: Any, y: Tensor, d: Any, x: Tensor, dims: Any, **options: Any) -> Tensor:
    axes, correction = _shifted(dims, x), options.get("correction")
    count = math.prod(d[0].shape[axis] for axis in axes) - (1 if correction is None else correction)
    centred = x - x.mean([axis - 1 for axis in axes], keepdim=True)
    return (d[0] * centred).sum(axes, options.get("keepdim", False)) * 2 / count


@_rule("linalg_vector_norm")
def _norm(op: Any, y: Tensor, d: Any, x: Tensor, order: float, dims: Any, keep: bool) -> Tensor:
    norm = op(x, order, dims, True).clamp(min=torch.finfo(x.dtype).tiny)
    return (d[0] * (x.sign() * (x.abs() / norm) ** (order - 1))).sum(_shifted(dims, x), keep)


def _standardised(x: Tensor, t: Any, axes: list[int], eps: float) -> tuple[Tensor, Any]:
    """Return x with mean 0 and variance 1 over these negative axes, and its tangents."""
    centred = x - x.mean(axes, keepdim=True)
    scale = (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    z = centred * scale
    if t is not None:
        t = (t - t.mean(axes, keepdim=True) - z * (t * z).mean(axes, keepdim=True)) * scale
    return z, t


def _by_channel(z: Tensor, t: Any, weight: Any, d: Any) -> Any:
    """Return the tangents of z * weight + bias, for a weight and a bias of each channel."""
    gain, dw, db = (
        v if v is None else v.reshape(*v.shape, *[1] * (z.ndim - 2)) for v in (weight, d[1], d[2])
    )
    return _total(z, (t, 1 if gain is None else gain), (dw, z), (db, 1)), None, None


@_rule("native_layer_norm")
def _layer_norm(op: Any, y: Any, d: Any, x: Tensor, shape: Any, weight: Any, *args: Any) -> Any:
    z, t = _standardised(x, d[0], list(range(-len(shape), 0)), args[-1])
    return _total(z, (t, 1 if weight is None else weight), (d[2], z), (d[3], 1)), None, None


@_rule("native_group_norm")
def _group_norm(op: Any, y: Any, d: Any, x: Tensor, weight: Any, *args: Any) -> Any:
    grouped, (groups, eps) = x.reshape(x.shape[0], args[-2], -1), args[-2:]
    t = None if d[0] is None else d[0].reshape(d[0].shape[0], x.shape[0], groups, -1)
    z, t = _standardised(grouped, t, [-1], eps)
    return _by_channel(z.reshape(x.shape), t if t is None else t.reshape(d[0].shape), weight, d)


@_rule("_native_batch_norm_legit.no_stats")  # which is what InstanceNorm calls
def _instance_norm(op: Any, y: Any, d: Any, x: Tensor, weight: Any, *args: Any) -> Any:
    axes = [axis - x.ndim for axis in range(x.ndim) if axis != 1]
    return _by_channel(*_standardised(x, d[0], axes, args[-1]), weight, d)


@_rule("_native_batch_norm_legit_no_training")
def _batch_norm(op: Any, y: Any, d: Any, x: Tensor, weight: Any, bias: Any, *args: Any) -> Any:
    mean, variance, _, eps = args
    scale = (variance + eps).rsqrt()
    if d[1] is not None:
        x, d = x - mean.reshape(-1, *[1] * (x.ndim - 2)), [d[0], d[1] * scale, d[2]]
    return _by_channel(x, d[0], scale if weight is None else scale * weight, d)


@_rule("getitem")
def _item(op: Any, y: Tensor, d: Any, results: Any, index: int) -> Any:
    return d[0][index]
