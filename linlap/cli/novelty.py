"""How well a posterior finds unfamiliar inputs beside the free scores, as a table and in words."""

from collections.abc import Mapping

from linlap.likelihoods.decisions import FALSE_ALARMS
from linlap.metrics.verdict import outcome
from linlap.robustness import Detection

FREE = {
    "plain": "the plain network's entropy",
    "energy": "the plain network's energy",
    "neighbour": "the nearest-neighbour distance",
}
_OURS = {
    "linlap": "linlap's entropy",
    "mutual information": "linlap's mutual information",
    "unfamiliar": "linlap's unfamiliar",
}


def rows(found: Mapping[str, Detection]) -> list[list[str]]:
    return [["ranked by", "AUROC", f"found at {FALSE_ALARMS:.0%} false alarms"]] + [
        [title, str(found[name].auroc), f"{found[name].flagged():.1%}"]
        for name, title in (FREE | _OURS).items()
        if name in found
    ]


def verdict(found: Mapping[str, Detection]) -> str:
    """Set the score that the manual advises against the plain entropy and the best free score."""
    ours = "unfamiliar" if "unfamiliar" in found else "linlap"
    best = max((name for name in FREE if name in found), key=lambda name: found[name].auroc)
    sentences = [
        f"At {FALSE_ALARMS:.0%} false alarms, linlap finds {found[ours].flagged():.0%} of the "
        "unfamiliar inputs."
    ]
    for name in dict.fromkeys(["plain", best]):
        lead = found[ours].lead(found[name])
        sentences.append(
            f"{FREE[name].capitalize()} finds {found[name].flagged():.0%}, and {outcome(lead)} in "
            f"AUROC ({-lead:+.3f} +- {lead.error:.3f})."
        )
    return " ".join(sentences)
