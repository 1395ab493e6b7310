"""The whole job on an embedded network and scikit-learn's digits."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_sample_images
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

import linlap
from linlap import Posterior, Prediction, models, shifts
from linlap.calibration import tuning
from linlap.calibration.tuning import Calibration
from linlap.cli import demo_figure, novelty
from linlap.cli.report import write_report
from linlap.files import storage
from linlap.laplace.posterior import predictive_of
from linlap.metrics import Evaluation
from linlap.metrics.evaluation import format_table, wrapped
from linlap.metrics.scoring import Scorer
from linlap.robustness import Detection, out_of_distribution

CLEAN, SHIFTED = "Clean images", "Shifted images (one pixel down)"
_ANCHORS = 100  # of each half, for the joint score over views
_SHIFT = (
    "Digits moved down a pixel\nThe plain network's NLL is {before.plain[nll]:.2f}, and linlap's "
    "with no labels is {before.linlap[nll]:.2f}. The shift voids the guarantees: {void:.0%} of the "
    "answers that linlap accepts are wrong. Calibrated on shifted digits, it accepts "
    "{after.decisions[accepted]:.0%}, and its NLL is {after.linlap[nll]:.2f} against "
    "{after.scaled[nll]:.2f} for temperature scaling."
)
Decisions = dict[str, dict[str, float]]  # by name, and then "plain" (tempered) or "linlap"


@dataclass(frozen=True)
class Demo:
    """The scores with no held-out labels and after `calibrate`, each by the images' title."""

    posterior: Posterior
    before: dict[str, Evaluation]
    after: dict[str, Evaluation]
    decisions: dict[str, dict[str, Decisions]]
    detections: dict[str, Detection]

    def to_dict(self) -> dict[str, Any]:
        found = {
            title: scores.to_dict() | self.decisions[title] | {"after": self.after[title].to_dict()}
            for title, scores in self.before.items()
        }
        found[CLEAN]["detection"] = {
            name: {"auroc": float(each.auroc), "flagged": each.flagged()}
            for name, each in self.detections.items()
        }
        return found

    def __str__(self) -> str:
        void = self.decisions[SHIFTED]["calibrated"]["accepted_error"]["linlap"]
        shift = _SHIFT.format(before=self.before[SHIFTED], after=self.after[SHIFTED], void=void)
        parts = [
            f"{self.posterior}\nLower NLL, Brier and ECE are better.",
            f"With no held-out labels\n{self.before[CLEAN]}",
            f"Calibrated on each half of the digits, and scored on the other\n{self.after[CLEAN]}",
            f"Photographs among the digits\n{format_table(novelty.rows(self.detections))}",
            wrapped(novelty.verdict(self.detections)),
            "\n".join(wrapped(line) for line in shift.splitlines()),
        ]
        return "\n\n".join(parts)


@dataclass(frozen=True)
class _Half:
    """Half of the test digits, predicted once for all the calibrations."""

    prediction: Prediction
    views: list[Prediction]  # of the first few
    labels: Tensor


def run_demo(figure_path: Path, report_path: Path | None, progress: bool) -> Demo:
    train, (x, y) = models.digits_data()
    images, photographs = {CLEAN: x, SHIFTED: shifts.translate(x, 1, 0)}, _photographs()
    model = models.digits_resnet(trained=True, batch_norm=False)
    posterior = linlap.fit(model, train, "classification", progress=progress)

    # The guarantees need two halves that are alike, and the digits do not come shuffled.
    held, new = torch.randperm(len(y), generator=torch.Generator().manual_seed(0)).chunk(2)
    predict = torch.no_grad()(predictive_of(posterior).with_features(x).predict)
    halves = {
        title: [
            _Half(predict(each[rows]), list(map(predict, _views(each[rows[:_ANCHORS]]))), y[rows])
            for rows in (held, new)
        ]
        for title, each in tqdm(images.items(), "scoring", disable=not progress, leave=False)
    }
    strange = predict(photographs)

    with warnings.catch_warnings():
        # Their remedy is more held-out data, which the demo lacks. It prints the share accepted.
        warnings.filterwarnings("ignore", "The held-out labels tell too little|Nothing is accepted")
        # Each half is scored after calibrating on the other, so that no one split decides.
        tuned = {title: [_calibrated(half) for half in own[::-1]] for title, own in halves.items()}
        before = {title: _scores(own, [None, None]) for title, own in halves.items()}
        after = {
            title: _scores(own, [c["linlap"] for c in tuned[title]])
            for title, own in halves.items()
        }
        cases = {title: [(h.prediction, h.labels) for h in own] for title, own in halves.items()}
        decisions = {title: {"calibrated": _rates(tuned[CLEAN], cases[title])} for title in images}
        decisions[CLEAN]["photographs"] = _rates(tuned[CLEAN], [(strange, None)] * 2)
        decisions[SHIFTED]["calibrated_again"] = _rates(tuned[SHIFTED], cases[SHIFTED])
    last = tuned[CLEAN][1]["linlap"]
    detections = out_of_distribution(last.of(halves[CLEAN][1].prediction), last.of(strange))

    figure = demo_figure.draw(
        demo_figure.losses("Ordinary digits", x, before[CLEAN], after[CLEAN]),
        demo_figure.found("Patches of photographs", photographs, detections),
        demo_figure.losses(
            "Digits moved down a pixel", images[SHIFTED], before[SHIFTED], after[SHIFTED]
        ),
    )
    with storage.replacing(figure_path) as scratch:
        figure.savefig(scratch, dpi=100, format=figure_path.suffix[1:] or "png")
    if report_path:
        posterior.calibrate((x[held], y[held]), progress=progress)
        title = "The demo's digits, after calibrating"
        write_report(report_path, title, posterior, after[CLEAN], (x[new], y[new]), photographs)
    return Demo(posterior, before, after, decisions, detections)


def _calibrated(half: _Half) -> dict[str, Calibration]:
    """Do what `Posterior.calibrate` does, to the plain network and to the posterior alike."""
    sides = {"plain": half.prediction.plain(), "linlap": half.prediction}
    return {side: tuning.calibrate([(own, half.labels)]) for side, own in sides.items()}


def _scores(halves: Sequence[_Half], calibrations: Sequence[Calibration | None]) -> Evaluation:
    scorer = Scorer()
    for half, tuned in zip(halves, calibrations, strict=True):
        whole, *views = (tuned.of(p) if tuned else p for p in (half.prediction, *half.views))
        scorer.calibrated_anew(tuned.plain_temperature if tuned else None)
        scorer.add(whole, half.labels)
        scorer.add_views(views, half.labels[:_ANCHORS])
    return scorer.result()


def _rates(
    calibrations: Sequence[dict[str, Calibration]],
    cases: Sequence[tuple[Prediction, Tensor | None]],
) -> Decisions:
    terms: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for tuned, (prediction, labels) in zip(calibrations, cases, strict=True):
        for side, own in (("plain", prediction.plain()), ("linlap", prediction)):
            for name, values in _decided(tuned[side].of(own), labels):
                terms[name][side].append(values.float())
    return {
        name: {side: float(torch.cat(x).mean().nan_to_num()) for side, x in sides.items()}
        for name, sides in terms.items()
    }


def _decided(prediction: Prediction, labels: Tensor | None) -> Iterator[tuple[str, Tensor]]:
    if labels is not None:
        wrong, accepted = prediction.probs.argmax(1) != labels, prediction.accepted()
        yield "nll", -prediction.log_prob(labels)
        yield from {"wrong": wrong, "accepted": accepted, "accepted_error": wrong[accepted]}.items()
    yield "unfamiliar", prediction.unfamiliar()


def _views(batch: Tensor) -> list[Tensor]:
    # Moving by a pixel, the usual view, is more than an 8 x 8 digit and this network can bear.
    return [shifts.blur(batch, sigma) * gain for sigma in (0, 0.35, 0.45) for gain in (0.9, 1, 1.1)]


def _photographs() -> Tensor:
    """Cut scikit-learn's two photographs into grey patches of a digit's size and range."""
    grey = torch.stack([torch.tensor(photo) / 255 for photo in load_sample_images().images]).mean(3)
    return F.unfold(F.avg_pool2d(grey[:, None], 4), 8, stride=8).mT.reshape(-1, 1, 8, 8)
