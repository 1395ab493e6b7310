"""An evaluation in plain words: which differences from the free alternatives are real."""

from collections.abc import Mapping

from linlap.metrics.evaluation import Score, wrapped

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
_ERRORS = 2  # standard errors. At one, chance alone would give most verdicts a gain or a loss.
_NEGLIGIBLE = 1e-5  # a difference below this is rounding, however steady it is
Gains = Mapping[str, Score]  # linlap's leads over one rival, with the errors of paired differences


def sign(lead: Score) -> int:
    """Return 1 for a gain, -1 for a loss, and 0 for a difference that chance explains."""
    return 0 if abs(lead) <= max(_ERRORS * lead.error, _NEGLIGIBLE) else 1 if lead > 0 else -1


def outcome(lead: Score) -> str:
    """Say how the rival fares."""
    return ("does better", "ties", "does worse")[sign(lead) + 1]


def verdict(gains: Mapping[str, Gains], nll: float) -> str:
    """Word linlap's leads, by rival. `nll` is linlap's own.

    The rivals are "plain", "control", and temperature scaling: either "scaled", from the labels of
    `calibrate`, or "cross-fitted" on the scored labels.
    """
    plain, control, calibrated = gains["plain"], gains["control"], "scaled" in gains
    # Noise that is tied to each input raises a joint score too, and knows nothing.
    hollow = [name for name, lead in control.items() if sign(lead) < 1]
    sentences = [_comparison(plain, hollow, "the plain network")]
    if calibrated:
        sentences.append(_comparison(gains["scaled"], hollow, "temperature scaling"))
    if matched := _beyond({name: plain[name] for name in hollow}, 1):
        sentences.append(f"Its {_listed(matched)} is no gain, since the noise control matches it.")
    tempered = gains.get("cross-fitted", {})
    if (lead := tempered.get("nll")) is not None:
        sentences.append(
            f"Temperature scaling, given half of these labels, {outcome(lead)}: its NLL is "
            f"{nll + lead:.3f}, and linlap's is {nll:.3f}."
        )
    if not calibrated and (_beyond(plain, -1) or _beyond(tempered, -1)):
        sentences.append("Try calibrate on held-out examples, which tunes for their NLL.")
    elif _beyond(plain, -1):
        sentences.append(
            "Calibrate on more examples that are like these, or fit with more samples or other "
            "weights. The prediction's mean is still the plain network's output."
        )
    elif not _beyond(plain, 1):
        sentences.append("More test examples, or shifted ones, would tell the two apart.")
    return wrapped(" ".join(sentences))


def with_no_estimate(text: str, inputs_suffice: bool) -> str:
    """Add that the default knows nothing of the error on new inputs."""
    advice = "The fit had no way to estimate the network's error on new inputs, so call calibrate"
    data = "with some, even without labels" if inputs_suffice else "with held-out examples"
    return wrapped(f"{text} {advice} {data}.")


def _beyond(gains: Gains, direction: int) -> list[str]:
    return [
        title for name, title in _NAMES.items() if name in gains and sign(gains[name]) == direction
    ]


def _comparison(gains: Gains, hollow: list[str], rival: str) -> str:
    better = _beyond({name: lead for name, lead in gains.items() if name not in hollow}, 1)
    parts = [
        f"{word} {_listed(names)}"
        for word, names in (("better in", better), ("worse in", _beyond(gains, -1)))
        if names
    ]
    if not parts:
        return f"Against {rival}, linlap has no gain or loss beyond two standard errors."
    return f"Against {rival}, by over two standard errors, linlap is {'; it is '.join(parts)}."


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
