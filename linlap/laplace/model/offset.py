"""What the uncertain weights have learnt, as a vector u of the weights.

The linear model is h(x) = f(x) + J(x) (m - u), with a prior on m that is centred on zero. At m = u
it is the network. At m = 0 it is the rest of the network: the skips, masks, offsets and frozen
layers, which no weight has to produce a second time.
"""

from functools import partial

import torch
from torch import Tensor

from linlap.laplace.model.examples import Examples
from linlap.laplace.model.training_set import TrainingSet
from linlap.network.autograd import gradients, leaves
from linlap.network.pytree import Inputs
from linlap.runtime import seeding

_EXAMPLES = 32  # that show which weights reach the outputs
_CENTRING_EXAMPLES = 2048  # which give the outputs' mean to 2% of their deviation
_NEARLY_LINEAR = 0.25  # of J u: enough for a linear mean beside a scale that is not
_CANCELLED = 1e-3  # terms whose sum is below this share of their norm cancel, but for rounding


def find_offset(data: TrainingSet) -> tuple[Tensor | None, list[str]]:
    """Return u and the names of its tensors: the last uncertain ones, in which f is often linear.

    With no u the linear model is J m, and the uncertain weights produce the whole output.
    """
    network, order = data.jacobian.network, seeding.permutation(data.n_batches, "origin")
    batch = next((x for x in data.read(order) if x.curvature.weights.any()), None)
    if batch is None:
        return None, []
    batch = batch.take(batch.curvature.weights.sum(1).argsort(descending=True)[:_EXAMPLES])
    last, rest, biases = _last_weights(data, batch.inputs)
    learnt = network.flatten(
        {name: x[None] * (name in last) for name, x in network.weights.items()}
    )

    # Where the outputs are normalised, as a cosine head's are, no u takes them back to the rest.
    offset = batch.outputs - data.jacobian.jvp(batch.inputs, learnt)[0]
    differences = torch.stack([offset - rest, batch.outputs - rest, rest])
    left, whole, kept = batch.curvature.transpose(differences).flatten(1).double()
    if not (left @ whole <= whole @ whole / 2 or left @ left <= kept @ kept):
        return None, []
    if data.likelihood.classifies:
        return learnt[0], last
    # Through a nonlinearity, such as a softplus, a bias would hand the trained shape to the offset.
    centred = _centred(data, order, learnt, biases)
    return (centred if _is_linear(data, batch, centred) else learnt)[0], last


def _is_linear(data: TrainingSet, batch: Examples, learnt: Tensor) -> bool:
    """Return whether f - J u is about what the network itself gives without u."""
    network = data.jacobian.network
    parts = network.unflatten(learnt[0])
    without = data.jacobian.forward(
        batch.inputs, {n: x - parts[n] for n, x in network.weights.items()}
    )
    produced = data.jacobian.jvp(batch.inputs, learnt)
    error = batch.curvature.transpose(batch.outputs - without.detach() - produced).norm()
    return bool(error <= _NEARLY_LINEAR * batch.curvature.transpose(produced).norm())


def _last_weights(data: TrainingSet, inputs: Inputs) -> tuple[list[str], Tensor, Tensor]:
    """Set tensors to zero, from the outputs backwards, until the others are only biases.

    A bias moves every example alike, whatever its name or its shape. Return the tensors' names, the
    outputs that are left, and (1, weights) with ones for the biases.
    """
    network, shape = data.jacobian.network, data.jacobian.output_shape
    trained, last = network.weights, list[str]()
    direction = seeding.normal((1, network.size), next(iter(trained.values())), "origin")
    live = data.jacobian.jvp(inputs, direction)[0] != 0  # outputs that no mask has fixed
    first = found = _Reach(data, inputs, live, last)
    # A tensor with one entry for each output, or one in all, may be a scale, or a bias before a
    # nonlinearity. It counts only if it still tells the inputs apart once the others are gone.
    waits = {name: x.numel() in (1, *shape, shape.numel()) for name, x in trained.items()}
    while varying := [x for x in found.order if found.varies(x) and found.scales(x)]:
        last.append(min(varying, key=waits.__getitem__))
        found = _Reach(data, inputs, live, last)
    biases = {n: (first.constant(n) * (n in found.order))[None].to(x) for n, x in trained.items()}
    return last, found.outputs, network.flatten(biases)


class _Reach:
    """How the outputs depend on each tensor, once those that are `removed` are zero."""

    def __init__(self, data: TrainingSet, inputs: Inputs, live: Tensor, removed: list[str]) -> None:
        self._trained = data.jacobian.network.weights
        weights = leaves({name: x * (name not in removed) for name, x in self._trained.items()})
        others = {name: x for name, x in weights.items() if name not in removed}
        arrivals: list[str] = []  # of the gradients, of which the last layer's is first
        for name, value in others.items():
            value.register_hook(partial(lambda name, _: arrivals.append(name), name))
        outputs = data.jacobian.forward(inputs, weights)
        self.outputs = outputs.detach()
        cotangent = seeding.normal(outputs.shape, outputs, "origin") * live
        # One image stands for many examples.
        axis = 0 if len(outputs) > 1 else outputs.shape.index(max(outputs.shape))

        def pulled_back(values: Tensor) -> dict[str, Tensor]:
            found = zip(others, gradients(outputs, others, values) if others else (), strict=True)
            return {n: x.to_dense().nan_to_num(0.0, 0.0, 0.0) for n, x in found if x is not None}

        self._whole = pulled_back(cotangent)
        self.order = [name for name in arrivals if name in self._whole and self._whole[name].any()]
        mean = cotangent.sum(axis, keepdim=True) / live.sum(axis, keepdim=True).clamp(min=1)
        self._contrasts = pulled_back(cotangent - mean * live)

    def varies(self, name: str) -> bool:
        return bool(self._contrasts[name].norm() > _CANCELLED * self._whole[name].norm())

    def constant(self, name: str) -> Tensor:
        """Return which of its entries move every example alike."""
        if name not in self.order:
            return torch.zeros_like(self._trained[name])
        return self._contrasts[name].abs() < _CANCELLED * self._whole[name].abs()

    def scales(self, name: str) -> bool:
        """The size of a weight that is normalised before its use has no effect."""
        terms = self._whole[name] * self._trained[name]
        return bool(terms.sum().abs() >= _CANCELLED * terms.norm())


def _centred(data: TrainingSet, order: list[int], learnt: Tensor, biases: Tensor) -> Tensor:
    """Give u the last layers' biases at which J u has a mean of zero over the training data.

    The targets' own mean is then no signal, whichever weights the network produces it with.
    """
    jacobian = data.jacobian
    if not biases.any():
        return learnt
    order = order[: max(1, _CENTRING_EXAMPLES // data.batch_size)]

    def curved(vectors: Tensor) -> Tensor:
        """Return the biases' part of M v."""

        def of(batch: Examples) -> Tensor:
            moves = batch.curvature.transpose(jacobian.jvp(batch.inputs, vectors))
            return jacobian.vjp(batch.inputs, batch.curvature.apply(moves))

        return biases * sum(map(of, data.read(order)))

    # One step of Jacobi's method with a line search: exact where each bias has its own output.
    slope, diagonal = curved(torch.cat([learnt, biases])).double()
    step = (slope / diagonal).where(diagonal > 0, 0)
    length = slope @ step / (curved(step[None].to(learnt))[0].double() @ step)
    return learnt - (length * step).nan_to_num(0.0, 0.0, 0.0).to(learnt)
