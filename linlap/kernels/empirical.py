"""The tangent kernel of a real network."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from linlap.autodiff.jacobian import Jacobian
from linlap.kernels.base import Kernel
from linlap.network.network import Network
from linlap.network.pytree import example_of
from linlap.runtime.precision import isolated

_HELD = 2**26  # numbers in the rows of one Jacobian


class EmpiricalNTK(Kernel):
    """k = J(x) J(x')' at the model's present weights, averaged over its outputs.

    `weights` selects as in `linlap.fit`. `output` picks one of the flattened outputs instead of
    the average, which takes a backward pass for each. The model is copied.

    >>> kernel = linlap.kernels.EmpiricalNTK(nn.Linear(1, 1))  # x x' + 1
    >>> kernel(torch.tensor([[2.0]]), torch.tensor([[1.0], [3.0]]))
    tensor([[3., 7.]])
    """

    def __init__(
        self,
        model: nn.Module,
        weights: str | Sequence[str] | None = None,
        output: int | None = None,
    ) -> None:
        self._network, self._weights, self._output = Network(model), weights, output
        self._takes_indices = any(isinstance(layer, nn.Embedding) for layer in model.modules())
        self._jacobian: Jacobian | None = None

    def __call__(self, x1: Tensor, x2: Tensor) -> Tensor:
        outputs = self._outputs(x1)
        total = self._zeros(x1, len(x1), len(x2))
        for output in outputs:
            for these, rows in self._rows(x1, output):
                if x1 is x2 and len(rows) == len(x1):
                    total += rows @ rows.T
                    continue
                for those, others in self._rows(x2, output):
                    total[these, those] += rows @ others.to(rows).T
        return total / len(outputs)

    def diagonal(self, x: Tensor) -> Tensor:
        outputs = self._outputs(x)
        total = self._zeros(x, len(x))
        for output in outputs:
            for these, rows in self._rows(x, output):
                total[these] += rows.square().sum(1)
        return total / len(outputs)

    def _zeros(self, x: Tensor, *shape: int) -> Tensor:
        return x.new_zeros(shape, dtype=x.dtype if x.is_floating_point() else self._network.dtype)

    def _prepare(self, x: Tensor) -> Tensor:
        # A Gaussian process holds its inputs as floats, even when they are tokens.
        tokens = self._takes_indices and bool((x == x.long()).all())
        return self._network.prepare(x.long() if tokens else x)

    def _outputs(self, x: Tensor) -> Sequence[int]:
        if self._jacobian is None:
            with isolated(self._network.device):
                example = self._prepare(example_of(x, 4))
                self._network.select(self._weights, example)
                self._jacobian = Jacobian(self._network, example)
        outputs = range(self._jacobian.output_shape.numel())
        if self._output is not None and self._output not in outputs:
            raise ValueError(
                f"The model has {len(outputs)} outputs, so output cannot be {self._output}."
            )
        return outputs if self._output is None else [self._output]

    def _rows(self, x: Tensor, output: int) -> Iterator[tuple[slice, Tensor]]:
        jacobian, network = self._jacobian, self._network
        assert jacobian is not None
        pick = torch.zeros(jacobian.output_shape, dtype=network.dtype, device=network.device)
        pick.view(-1)[output] = 1
        held = max(1, _HELD // network.size)
        for start in range(0, len(x), held):
            parts = []
            with isolated(network.device):
                for some in self._prepare(x[start : start + held]).split(jacobian.capacity):
                    picks = pick.expand(len(some), *pick.shape)
                    parts.append(network.flatten(jacobian.rows(some, picks)))
            yield slice(start, start + held), torch.cat(parts).to(self._zeros(x))
