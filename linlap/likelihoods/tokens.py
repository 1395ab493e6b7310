"""A language model's tokens: labels that the model shifts, a learnt prompt, a large vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from linlap.likelihoods.base import Likelihood
from linlap.likelihoods.curvature import Curvature
from linlap.likelihoods.discrete import Categorical
from linlap.runtime import seeding
from linlap.runtime.arguments import check_whole

_LARGE_VOCABULARY = 1000  # from here a row for each token and class is out of reach
_ROWS = 4096  # for the whole data, by default; each costs about two forward passes of a sequence
_FEWEST_PROBES, _MOST_PROBES = 2, 64
_SIGNS = 2**20  # so many that two stretches of them have a correlation of about 0.001


@dataclass(frozen=True, repr=False)
class Tokens(Categorical):
    """A token at each position, for outputs (examples, positions, vocabulary).

    "classification" turns into this by itself for such models; pass it to overrule a choice.

    With `shift`, position t is scored against label t + 1, as in Hugging Face's causal models.
    With `probes`, a sequence's curvature is estimated from that many random directions; 0 keeps
    it exact. None decides from the model and the data. `virtual_tokens` is the number of positions
    that a learnt prompt adds at the start of the outputs, which need no labels. For peft's prompts
    it is found from the model.

    >>> linlap.likelihoods.Tokens(shift=True).labels(torch.tensor([[7, 8, 9]]))
    tensor([[8, 9, 0]])
    """

    class_axis: int | None = -1
    shift: bool | None = field(default=None, kw_only=True)
    probes: int | None = field(default=None, kw_only=True)
    virtual_tokens: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("probes", self.probes or 0, 0)
        check_whole("virtual_tokens", self.virtual_tokens, 0)
        object.__setattr__(self, "virtual_tokens", int(self.virtual_tokens))  # for a file's JSON

    @property
    def is_large(self) -> bool:
        return bool(self.probes)

    def bind(self, outputs: Tensor, targets: Tensor) -> Categorical:
        if outputs.ndim != 3 or self.class_axis not in (-1, 2):
            raise ValueError(
                "Tokens needs outputs of shape (examples, positions, vocabulary), and these have "
                f"{tuple(outputs.shape)}. Use 'classification'."
            )
        return super().bind(outputs, targets)

    def align(self, outputs: Tensor, targets: Tensor) -> Tensor:
        lacking = self._unlabelled_positions(outputs, targets)
        aligned = super().align(outputs[:, lacking:], targets)
        if not lacking:
            return aligned
        if aligned.is_floating_point():
            return F.pad(aligned, (0, 0, lacking, 0))
        return F.pad(aligned, (lacking, 0), value=self.ignore_index)

    def _unlabelled_positions(self, outputs: Tensor, targets: Tensor) -> int:
        """Return the number of virtual tokens, or 0 if the targets cover those too."""
        if not self.virtual_tokens or _matches(outputs, targets):
            return 0
        real = outputs[:, self.virtual_tokens :]
        if not _matches(real, targets):
            raise ValueError(
                f"Outputs of shape {tuple(outputs.shape)} that begin with {self.virtual_tokens} "
                f"virtual tokens need labels of shape {tuple(real.shape[:2])}, but the labels have "
                f"shape {tuple(targets.shape)}. Give one label for each token of the input, with "
                f"{self.ignore_index} for those that do not count."
            )
        return self.virtual_tokens

    def _scored(self, targets: Tensor) -> Tensor:
        """Soft labels, such as a teacher's probabilities, line up with the outputs already."""
        if not self.shift or targets.is_floating_point():
            return targets
        return F.pad(targets[:, 1:], (0, 1), value=self.ignore_index)

    def observed(self, targets: Tensor) -> Tensor:
        return super().observed(self._scored(targets))

    def labels(self, targets: Tensor) -> Tensor:
        return super().labels(self._scored(targets))

    def training_curvature(self, outputs: Tensor, targets: Tensor, rows: Tensor) -> Curvature:
        if not self.probes:
            return self.curvature(outputs, targets)
        return ProbedCurvature(outputs, self.total_counts(outputs, targets), self.probes, rows)


def _matches(outputs: Tensor, targets: Tensor) -> bool:
    """Return whether there is a label, hard or soft, for each position."""
    return targets.shape in (outputs.shape, outputs.shape[:2])


class ProbedCurvature:
    """A random factor of the softmax's curvature at all of a sequence's positions: E L L' = B.

    At each position a direction is s - p sum(s), where s is sqrt(p) with random signs. The signs
    follow from the sequence's row in the data, so that every pass meets the same factor.
    """

    def __init__(self, logits: Tensor, weight: Tensor, probes: int, rows: Tensor) -> None:
        self._probs = logits.softmax(-1)
        self._scale = (weight / probes).sqrt()
        self._rows, self._probes = rows.tolist(), probes
        traces = (1 - torch.linalg.vecdot(self._probs, self._probs)).clamp(min=0) * weight
        self.weights = (traces.sum(1, keepdim=True) / probes).repeat(1, probes)  # on average

    def _direction(self, example: int, probe: int) -> Tensor:
        probs = self._probs[example]
        generator = seeding.generator("tokens", self._rows[example], probe)
        starts = torch.randint(_SIGNS, probs.shape[:1], generator=generator, device="cpu")
        signed = _signs(probs.shape[1], probs.dtype, probs.device)[starts].mul_(probs.sqrt())
        signed.addcmul_(probs, signed.sum(1, keepdim=True), value=-1)
        return signed.mul_(self._scale[example, :, None])

    def apply(self, coefficients: Tensor) -> Tensor:
        result = self._probs.new_zeros(len(coefficients), *self._probs.shape)
        for example, probe in coefficients.any(0).nonzero().tolist():
            factors = coefficients[:, example, probe, None, None]
            result[:, example].addcmul_(factors, self._direction(example, probe))
        return result

    def transpose(self, tangents: Tensor) -> Tensor:
        products = [
            tangents[:, example].flatten(1) @ self._direction(example, probe).flatten()
            for example in range(len(self._rows))
            for probe in range(self._probes)
        ]
        return torch.stack(products, dim=1).view(len(tangents), -1, self._probes)


@lru_cache(maxsize=2)
def _signs(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return every stretch of one long run of signs: copying is far cheaper than drawing."""
    like = torch.zeros((), dtype=dtype, device=device)
    return seeding.normal((_SIGNS + length,), like, "signs").sign().unfold(0, length, 1)


def for_sequences(
    likelihood: Likelihood,
    outputs: Tensor,
    targets: Tensor,
    n_examples: int,
    shifted: Callable[[int, int], bool],
    virtual_tokens: int = 0,
) -> Likelihood:
    """Return `Tokens`, with its choices made, if these are a language model's outputs.

    `shifted` tells, given the ignore_index and the number of virtual tokens, whether the labels
    are yet to be shifted.
    """
    if (
        not isinstance(likelihood, Categorical)
        or type(likelihood) not in (Categorical, Tokens)
        or likelihood.class_axis not in (None, -1, 2)
        or outputs.ndim != 3
    ):
        return likelihood
    tokens = replace(Tokens(**likelihood.options()), class_axis=-1)
    virtual = tokens.virtual_tokens or virtual_tokens
    tokens = replace(tokens, virtual_tokens=virtual)
    if not _matches(outputs[:, tokens._unlabelled_positions(outputs, targets) :], targets):
        return likelihood
    if tokens.shift is None:
        tokens = replace(tokens, shift=targets.ndim == 2 and shifted(tokens.ignore_index, virtual))
    if tokens.probes is None:
        # Soft labels do not show by their shape that the classes are on the last axis.
        last = (
            targets.ndim == 2 or virtual > 0 or likelihood.bind(outputs, targets).class_axis == -1
        )
        probes = min(max(round(_ROWS / n_examples), _FEWEST_PROBES), _MOST_PROBES)
        tokens = replace(tokens, probes=probes * (last and outputs.shape[2] >= _LARGE_VOCABULARY))
    needed = tokens.shift or tokens.probes or virtual
    return tokens if needed or type(likelihood) is Tokens else likelihood
