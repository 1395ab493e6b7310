"""A network as a list of ATen operations, which gives f(x) and J(x) v for many v in one run.

It holds no state between calls and uses none of torch's transforms, so it is safe in threads and
torch.export can trace it in turn.
"""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from linlap.export.jvp_rules import CONSTANT, RULES
from linlap.network import torch_private

aten = torch.ops.aten
Group = Mapping[str, Tensor]  # vectors in some of the weights, by name: (k, *weight.shape)
# Gives the outputs, or a list of other tensors that are wanted with the outputs at its end.
Call = Callable[[nn.Module, list[Tensor]], Tensor | list[Tensor]]


class UntraceableError(RuntimeError):
    """The network has an operation that cannot be traced, or whose tangents have no rule."""


@dataclass(frozen=True)
class _Slot:
    number: int


@dataclass(frozen=True)
class _Step:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: int
    groups: tuple[int, ...]  # those whose tangents reach it
    spent: tuple[int, ...]  # the slots that no later step reads

    def __reduce__(self) -> tuple[Any, ...]:
        """torch's operators cannot be pickled, but their names can."""
        op = str(self.op) if hasattr(self.op, "overloadpacket") else self.op
        return _restored_step, (op, *list(vars(self).values())[1:])


def _restored_step(op: Any, *fields: Any) -> _Step:
    return _Step(attrgetter(op)(torch.ops) if isinstance(op, str) else op, *fields)


@cache
def _rule(op: Any) -> Any:
    return RULES.get(op.__name__, RULES.get(op.__name__.partition(".")[0]))


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, inputs: list[Tensor]) -> Tensor | list[Tensor]:
        return self.call(self.model, [x.clone() for x in inputs])


class Traced(nn.Module):
    """`call(model, inputs)`, for inputs shaped like `example` but for their number.

    Sequences of integers, such as token ids, may also have other lengths. Tracing swaps the
    model's weights, so it must be a copy that nothing else runs.
    """

    def __init__(
        self, model: nn.Module, call: Call, example: list[Tensor], groups: Sequence[Group]
    ) -> None:
        super().__init__()
        program = _export(_Flat(model, call), example)
        graph, signature = program.graph, program.graph_signature
        held = dict(program.state_dict) | program.constants
        names = signature.inputs_to_parameters | signature.inputs_to_buffers
        names |= signature.inputs_to_lifted_tensor_constants
        own_names = {id(value): name for name, value in model.named_parameters()}
        values: dict[fx.Node, Tensor] = {}
        vectors: list[dict[fx.Node, Tensor]] = [{} for _ in groups]
        inputs = []
        for node in graph.find_nodes(op="placeholder"):
            if node.name not in names:
                inputs.append(node)
            elif node.users:
                value = held[names[node.name]]
                if value.is_complex():
                    raise UntraceableError(
                        f"{names[node.name]} is complex, which cannot be traced."
                    )
                values[node] = value.detach()
                for group, found in zip(groups, vectors, strict=True):
                    if len(group.get(own_names.get(id(value), ""), ())):
                        found[node] = group[own_names[id(value)]]

        slots = {node: number for number, node in enumerate(graph.nodes)}
        self._constants = [slots[node] for node in values]
        self._vectors = [[slots[node] for node in found] for found in vectors]
        for node, value in values.items():
            self.register_parameter(f"constant{slots[node]}", nn.Parameter(value, False))
        for number, found in enumerate(vectors):
            for node, value in found.items():
                self.register_buffer(f"vectors{number}_{slots[node]}", value.contiguous())
        # They come after any buffers that the model changes.
        *others, output = graph.output_node().args[0][-len(signature.user_outputs) :]
        self._others = [slots[node] for node in others]
        self._inputs, self._output = [slots[node] for node in inputs], slots[output]
        self._steps = _plan(graph, {output, *others}, slots, [set(found) for found in vectors])
        self._dtype, self._n_axes = output.meta["val"].dtype, output.meta["val"].ndim
        self._counts = [len(next(iter(group.values()))) for group in groups]
        self._shapes = _Shapes([node.meta["val"] for node in inputs])
        # The most numbers that one example has in any step.
        results = (node.meta.get("val") for node in graph.nodes if node.op == "call_function")
        sizes: list[Any] = [x.numel() for x in results if isinstance(x, Tensor)]
        hints = [torch_private.traced_size(n)[1] for n in sizes if isinstance(n, torch.SymInt)]
        self.width: int = max(filter(None, hints), default=1) // len(example[0]) + 1

    def accepts(self, inputs: list[Tensor]) -> bool:
        return self._shapes.allow(inputs)

    def forward(self, inputs: list[Tensor], like: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the outputs, and each group's tangents followed by the call's other tensors.

        They have the device and the dtype of `like`.
        """
        values = {slot: getattr(self, f"constant{slot}") for slot in self._constants}
        values.update(zip(self._inputs, inputs, strict=True))
        tangents = [
            {slot: getattr(self, f"vectors{number}_{slot}") for slot in slots}
            for number, slots in enumerate(self._vectors)
        ]
        for step in self._steps:
            args, kwargs = _fill(step.args, values), step.kwargs
            if kwargs:
                kwargs = {key: self._placed(value, values, like) for key, value in kwargs.items()}
            values[step.result] = y = step.op(*args, **kwargs)
            for group in step.groups:
                known = tangents[group]
                known[step.result] = _rule(step.op)(
                    step.op, y, _fill(step.args, known, False), *args, **kwargs
                )
            for slot in step.spent:
                for known in (values, *tangents):
                    known.pop(slot, None)
        # A bare .squeeze() in the model drops the batch axis of a lone example.
        outputs = values[self._output]
        outputs = outputs[None] if outputs.ndim < self._n_axes else outputs
        products = [
            outputs.new_zeros(k, *outputs.shape) if t is None else t.reshape(k, *outputs.shape)
            for k, known in zip(self._counts, tangents, strict=True)
            for t in [known.get(self._output)]
        ]
        return outputs, products + [values[slot] for slot in self._others]

    def _placed(self, option: Any, values: dict[int, Any], like: Tensor) -> Any:
        """Tracing fixed the device and the dtype of new tensors. They are to follow `.to`."""
        if isinstance(option, torch.device):
            return like.device
        return like.dtype if option is self._dtype else _fill([option], values)[0]


def _fill(args: Sequence[Any], known: dict[int, Any], keep: bool = True) -> list[Any]:
    """Put what is known in place of the slots. Other arguments are kept, or become None."""
    return [
        known.get(arg.number)
        if isinstance(arg, _Slot)
        else _fill(arg, known, keep)
        if isinstance(arg, _Holder)
        else (arg if keep else None)
        for arg in args
    ]


class _Holder(list):
    """A list with slots in it. Lists of plain numbers, which are most, need no visit."""


class _Shapes:
    """The shapes of inputs for which a trace holds."""

    def __init__(self, fakes: list[Tensor]) -> None:
        self.sizes = [[torch_private.traced_size(n)[0] for n in x.shape[1:]] for x in fakes]
        self.dtypes = [None if x.is_floating_point() else x.dtype for x in fakes]
        free = {n for sizes in self.sizes for n in sizes if not isinstance(n, int)}
        guards = torch_private.shape_guards(fakes[0].shape[0])
        self.guards = [x for x in guards if x.free_symbols and x.free_symbols <= free]

    def allow(self, inputs: list[Tensor]) -> bool:
        found: dict[Any, Any] = {}
        for x, sizes, dtype in zip(inputs, self.sizes, self.dtypes, strict=True):
            if (
                x.ndim != len(sizes) + 1
                or x.shape[0] == 0
                or (None if x.is_floating_point() else x.dtype) != dtype
            ):
                return False
            for size, own in zip(x.shape[1:], sizes, strict=True):
                # Tracing takes a free length to be two or more.
                if size != (own if isinstance(own, int) else found.setdefault(own, size)) or (
                    size < 2 and own in found
                ):
                    return False
        concrete = all(isinstance(size, int) for size in found.values())
        return not concrete or all(guard.xreplace(found) for guard in self.guards)


def free_axes(example: list[Tensor]) -> list[dict[int, Any]]:
    """Return, for torch.export, the batch axis and the length of any sequences of integers."""
    free = torch.export.Dim
    lengths = {x.shape[1] for x in example if x.ndim > 1 and not x.is_floating_point()}
    return [
        {0: free.DYNAMIC} | ({1: free.AUTO} if lengths & set(x.shape[1:2]) else {}) for x in example
    ]


def _export(module: nn.Module, example: list[Tensor]) -> Any:
    table = torch.export.default_decompositions()
    for kept in (aten.linear.default, aten.detach.default):
        table.pop(kept, None)
    try:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            program = torch.export.export(
                module, (example,), dynamic_shapes=(free_axes(example),), strict=False
            )
            return program.run_decompositions(table)
    except Exception as error:  # Models raise what they like when tracing surprises them.
        raise UntraceableError(f"torch.export cannot trace the network{_place(error)}") from error


def _place(error: BaseException) -> str:
    """Return the model's last line that ran, and the start of torch's message."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (
        torch.__path__[0],
        *(__file__.rpartition("export")[0] + x for x in ("export", "network")),
        "<",
    )
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    line = f" at `{own[-1].line}` ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{line}: {str(error).strip().partition(chr(10))[0]}"


def _plan(
    graph: fx.Graph, results: set[fx.Node], slots: dict[fx.Node, int], reached: list[set[fx.Node]]
) -> list[_Step]:
    """Return the steps that the results need, which leaves out the trace's own assertions."""
    needed, last_reads = set(results), {}
    for node in reversed(graph.nodes):
        if node in needed:
            last_reads[node] = [source for source in node.all_input_nodes if source not in needed]
            needed.update(node.all_input_nodes)

    def convert(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            items = [convert(item) for item in arg]
            return _Holder(items) if any(isinstance(x, _Slot | _Holder) for x in items) else items
        return _Slot(slots[arg]) if isinstance(arg, fx.Node) else arg

    steps = []
    for node in graph.nodes:
        if node not in needed or node.op == "placeholder":
            continue
        if node.op != "call_function":
            raise UntraceableError(
                f"The network calls {next(iter(node.users)).target}{_layer(node)}. Replace that."
            )
        op, args, kwargs = node.target, list(node.args), dict(node.kwargs)
        # The traced strides may not be another input's. Global pooling only restrides its mean.
        if op == aten.view.default or (
            op == aten.as_strided.default and args[0].target == aten.mean.dim
        ):
            op, args = aten.reshape.default, args[:2]
        groups: tuple[int, ...] = ()
        if op.__name__.partition(".")[0] not in CONSTANT and _is_continuous(node.meta.get("val")):
            groups = tuple(g for g, seen in enumerate(reached) if seen & set(node.all_input_nodes))
        if groups and _rule(op) is None:
            raise UntraceableError(
                f"linlap has no rule for the derivative of {op}{_layer(node)}. Replace that "
                "operation, or select only weights after it, such as weights='last_layer'."
            )
        for group in groups:
            reached[group].add(node)
        for name, default in torch_private.positional_defaults(op)[len(args) :]:
            args.append(kwargs.pop(name, default))
        kwargs = {key: convert(value) for key, value in kwargs.items()}
        spent = tuple(slots[source] for source in last_reads[node])
        steps.append(_Step(op, tuple(map(convert, args)), kwargs, slots[node], groups, spent))
    return steps


def _is_continuous(result: Any) -> bool:
    first = result[0] if isinstance(result, tuple | list) else result
    return isinstance(first, Tensor) and (first.is_floating_point() or first.is_complex())


def _layer(node: fx.Node) -> str:
    """Say which layer, and which call in it, an operation comes from."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = paths[-1].removeprefix("model").strip(".") if paths else ""
    call = node.meta.get("torch_fn", ("", ""))[1].partition(".")[2]
    return f"{f', which {call} calls' if call else ''}{f', in the layer {path!r}' if path else ''}"
