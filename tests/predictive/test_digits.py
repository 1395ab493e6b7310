"""Decisions on real inputs, with the embedded network that is calibrated already."""

import pytest
import torch

import linlap
from linlap import models, robustness, shifts
from linlap.calibration import tuning
from linlap.cli.demo import _photographs

pytestmark = pytest.mark.filterwarnings("ignore:The held-out labels tell too little")


def share(flags):
    return float(flags.float().mean())


def test_photographs_are_flagged_and_calibrating_again_mends_a_shift():
    train, (x, y) = models.digits_data()
    held, new = torch.randperm(len(y), generator=torch.Generator().manual_seed(0)).chunk(2)
    posterior = linlap.fit(
        models.digits_resnet(trained=True), train, "classification", progress=False
    )
    posterior.calibrate((x[held], y[held]), progress=False)
    clean, strange = posterior.predict(x[new]), posterior.predict(_photographs())
    assert share(clean.probs.argmax(1) == y[new]) > 0.95

    plain = posterior.predict(x[held]).plain()
    tempered, limit = tuning.calibrate([(plain, y[held])]), plain.entropy.quantile(0.95)
    assert share(strange.unfamiliar()) > 2 * share(tempered.of(strange.plain()).unfamiliar()) > 0
    assert share(strange.unfamiliar()) > 2 * share(strange.plain().entropy > limit)
    assert share(strange.accepted()) > 0.5  # its guarantee is for familiar inputs alone
    detections = robustness.out_of_distribution(clean, strange)
    areas = [detections[name].auroc for name in ("plain", "linlap", "mutual information")]
    assert areas == sorted(areas)

    moved = shifts.translate(x, 1, 0)
    void = posterior.predict(moved[new])
    posterior.calibrate((moved[held], y[held]), progress=False)
    again = posterior.predict(moved[new])
    before, after = (share((p.probs.argmax(1) != y[new])[p.accepted()]) for p in (void, again))
    assert share(again.accepted()) > 0.5
    assert after < before / 2
