"""The size of a problem, and what a solver says that it would cost."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    """What a solver needs to know of a problem to state its cost, before the operator is built."""

    rows: int
    kept_rows: float  # after thinning
    weights: int  # the numbers in one answer
    columns: int
    groups: int  # noise levels
    itemsize: int
    explicit: bool  # whether z is held as weights, and not as the coefficients of G's rows
    block_rows: int
    batch_outputs: float  # the numbers in one column's product with a batch
    base_bytes: float  # what any solver needs
    spare_bytes: float  # how much more than the leanest solver's memory a faster one may take
    row_flops: float  # to produce one row
    product_flops: float  # of G G' with all the columns
    product_seconds: float  # the same on a typical machine
    mode_flops: float = 0.0  # of a softmax's mode, solved for as accurately as by a factorisation
    rounds: int = 1  # of tuning, at a guess
    stiff: bool = False  # whether the spectrum is too wide for stochastic steps
    noiseless: bool = False  # nearly, so that an iterative solver needs many more passes
    preconditioner_bytes: float = 0.0  # if the operator has its own
    row_numbers: int | None = None  # that a block holds for each row, if it does not write them out


@dataclass(frozen=True)
class Cost:
    flops: float  # of a whole fit, at a guess
    bytes: float  # beyond `Size.base_bytes`
    passes: tuple[float, float] = (10, 100)  # of a tuned fit: few and many
    least_passes: float = 0.0  # of products, before which the answers are of no use
