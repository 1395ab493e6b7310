"""What an evaluation means, in plain words."""

import textwrap
from collections.abc import Mapping

_NAMES = {
    "accuracy": "accuracy",
    "rmse": "RMSE",
    "nll": "NLL",
    "brier": "Brier score",
    "ece": "calibration error",
    "coverage": "coverage",
    "joint_ll_5": "joint score on repeats",
    "views_ll_5": "joint score over views",
}
_NEGLIGIBLE = 1e-5  # a difference below this is rounding, however steady it is
WIDTH = 100
Gains = Mapping[str, tuple[float, float]]  # by score: the gain and its standard error


def verdict(gains: Gains, over_scaling: Gains) -> str:
    """Word linlap's gains over the plain network, and over temperature scaling if it has any."""
    sentences = [_comparison(gains, "the plain network")]
    if over_scaling:
        sentences.append(_comparison(over_scaling, "temperature scaling"))
    worse = _beyond(gains, -1)
    if worse and not over_scaling:
        sentences.append("Try calibrate on held-out examples, which tunes for their NLL.")
    elif worse:
        sentences.append(
            "Calibrate on more examples that are like these, or fit with more samples or other "
            "weights. The prediction's mean is still the plain network's output."
        )
    elif not _beyond(gains, 1):
        sentences.append("More test examples, or shifted ones, would tell the two apart.")
    return textwrap.fill(" ".join(sentences), WIDTH)


def with_no_estimate(text: str, inputs_suffice: bool) -> str:
    """Add that the default knows nothing of the error on new inputs."""
    advice = "The fit had no way to estimate the network's error on new inputs, so call calibrate"
    data = "with some, even without labels" if inputs_suffice else "with held-out examples"
    return textwrap.fill(f"{text} {advice} {data}.", WIDTH)


def _beyond(gains: Gains, sign: int) -> list[str]:
    return [
        title
        for name, title in _NAMES.items()
        if name in gains and sign * gains[name][0] > max(gains[name][1], _NEGLIGIBLE)
    ]


def _comparison(gains: Gains, rival: str) -> str:
    better, worse = _beyond(gains, 1), _beyond(gains, -1)
    if not better and not worse:
        return f"linlap and {rival} differ by less than the standard error in every score."
    parts = [
        f"{word} {_listed(names)}"
        for word, names in (("better in", better), ("worse in", worse))
        if names
    ]
    return f"Against {rival}, by more than the standard error, linlap is {'; it is '.join(parts)}."


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
