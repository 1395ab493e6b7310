"""What a posterior keeps of its fit."""

from dataclasses import dataclass, field

from torch import Tensor

from linlap.data.fingerprints import Seen


@dataclass(frozen=True)
class Round:
    """An entry of `Posterior.history`: what one round of tuning solved at, and what it found.

    Attributes:
        prior_precision: The precision, or a dict with one for each layer.
        noise_std: A regression's noise level, or one for each output.
        effective_dimension: The number of directions in the weights that the data determines.
        effective_dimension_error: Its standard error.
        mode_norm: The mode's squared norm under the prior precision. The tuning aims to make it
            equal the effective dimension.
        error: The relative error of the solves.
        passes: The passes over the data so far.
        seconds: The time so far.
    """

    prior_precision: float | dict[str, float]
    noise_std: float | tuple[float, ...] | None
    effective_dimension: float
    effective_dimension_error: float
    mode_norm: float | None
    error: float
    passes: float
    seconds: float

    def __post_init__(self) -> None:
        if isinstance(self.noise_std, list):  # as a file has it
            object.__setattr__(self, "noise_std", tuple(self.noise_std))


@dataclass(frozen=True)
class Provenance:
    """How the samples were drawn, so that more can be drawn in the same way."""

    solver: str
    tolerance: float
    seed: int
    n_examples: int
    data: str | None = None  # its fingerprint, where that is known
    automatic: bool = False  # whether the solver and the tolerance were left to the defaults
    mixed_precision: bool = True
    zeros: str | None = None  # the fingerprint of its labels of class 0, where that is known
    ways: dict[str, str] = field(default_factory=dict)  # in which each derivative was taken
    noise_by_example: bool = False  # whether the rows' weights hold their known levels of noise


@dataclass(frozen=True, eq=False)
class FitRecord:
    """What a posterior reports of its fit, and what further solves go on from."""

    prior_std: Tensor | None  # which a compressed posterior does without
    history: list[Round]
    converged: bool
    provenance: Provenance
    row_weights: Tensor | None  # of the training data
    build: dict[str, bool] = field(default_factory=dict)  # options of the commands' `load_network`
    seen: Seen | None = None  # where the fit's release kept it
