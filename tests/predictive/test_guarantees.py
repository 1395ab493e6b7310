"""Each guarantee over many calibrations, with inputs that tie and scores that rounding moves."""

import copy
import re
from functools import cache

import pytest
import torch
from scipy.stats import binom
from torch import nn
from torch.nn import functional as F

import linlap
from linlap.calibration import tuning
from linlap.data.fingerprints import Seen, hash_examples
from linlap.likelihoods import Bernoulli, Categorical, Gaussian
from linlap.likelihoods.decisions import HeldOut
from linlap.runtime import devices

import trained

CALIBRATIONS, HELD, NEW = 200, 400, 600
KINDS = torch.tensor([[5.0, 0, 0], [0, 4.5, 0], [0, 0.3, 1.2], [0.5, 0.2, 0], [0, 0, 6]])
DIRECTIONS = torch.randn(4, 3, 3, generator=torch.Generator().manual_seed(0)) / 9


def draw(count, tied, real, rounding=0.0):
    """Return a prediction and its targets. Another batch size would round as `rounding` does."""
    outputs = KINDS[torch.randint(5, (count,))] if tied else 4 * torch.randn(count, 3)
    if real:
        noise = torch.randn(count, 3)
        y = outputs + (noise.round() if tied else noise)
    else:
        y = torch.distributions.Categorical(logits=outputs).sample()
    outputs = outputs + rounding * torch.randn(3)
    deviations = (1 + outputs) @ DIRECTIONS
    likelihood = Gaussian(1.0) if real else Categorical(-1)
    features = torch.cat([1 + outputs, outputs.norm(dim=1, keepdim=True)][: 1 + real], 1)
    return linlap.Prediction(outputs, deviations, likelihood, n_draws=8, features=features), y


@cache
def rates(tied, real):
    """Return, by guarantee, its rate of failure after each calibration."""
    torch.manual_seed(0)
    found = []
    for _ in range(CALIBRATIONS):
        halves = tuning.halves([draw(HELD, tied, real)])
        held = HeldOut.of(*([(p.distribution, y) for p, y in half] for half in halves))
        new, y = draw(NEW, tied, real, rounding=1e-5)
        new = new.with_held_out(held)
        failures = {"unfamiliar": new.unfamiliar(0.1)}
        if real:
            for whole in (False, True):
                lower, upper = new.interval(0.9, True, simultaneous=whole)
                missed = (y < lower) | (y > upper)
                failures[f"interval {whole}"] = missed.any(1) if whole else missed
        else:
            failures["sets"] = ~new.sets(0.9)[range(NEW), y]
            by_class = ~new.sets(0.9, by_class=True)[range(NEW), y]
            failures |= {f"class {label}": by_class[y == label] for label in range(3)}
            wrong = 1 - new.mean.softmax(1).gather(1, new.probs.argmax(1, keepdim=True))[:, 0]
            failures["accepted"] = wrong[new.accepted(0.1)]
        found.append({name: float(x.float().mean()) for name, x in failures.items()})
    return {name: torch.tensor([row[name] for row in found]) for name in found[0]}


@pytest.mark.filterwarnings("ignore:Nothing is accepted")
@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_every_guarantee_meets_its_rate(tied, real):
    for name, found in rates(tied, real).items():
        if name == "accepted":
            assert int((found > 0.1).sum()) <= binom.ppf(0.99, CALIBRATIONS, 0.1)
            assert found.isnan().float().mean() < 0.5
        else:
            assert found.mean() <= 0.1 + 2.5 * found.std() / CALIBRATIONS**0.5, name
            assert tied or found.mean() > 0.07, name


@pytest.mark.filterwarnings("ignore:Nothing is accepted")
def test_repeated_inputs_get_one_answer_alone_in_a_batch_and_when_exported():
    kinds = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    chances = torch.tensor([0.005, 0.98, 0.3, 0.55])
    picks = torch.randint(4, (1400,))
    x, y = kinds[picks], torch.bernoulli(chances[picks]).long()
    model = trained.train(trained.mlp(2, 8, 2), x[:400], y[:400], F.cross_entropy)
    posterior = trained.fit(model, (x[:400], y[:400])).calibrate((x[400:], y[400:]))
    exported = torch.export.export(posterior.module(), (kinds,)).module()(kinds)
    assert exported["accepted"].tolist() == [True, True, False, False]
    assert not exported["unfamiliar"].any()
    for name in ("sets", "accepted", "unfamiliar"):
        alone = torch.cat([getattr(posterior.predict(row[None]), name)() for row in kinds])
        assert torch.equal(alone, exported[name])
        assert torch.equal(getattr(posterior.predict(x), name)(), exported[name][picks])


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("shared", [96, 30])
def test_training_examples_are_refused_in_any_order_and_after_loading(shared, labelled, tmp_path):
    model, train, test = trained.blobs()
    trained.blobs_posterior().save(tmp_path / "saved")
    order = torch.randperm(shared + 100)
    x, y = (torch.cat([a[:shared], b[:100]])[order] for a, b in zip(train, test, strict=True))
    posterior = linlap.load(tmp_path / "saved", model)
    with pytest.raises(ValueError, match="are in the data that the posterior was fitted on"):
        posterior.calibrate((x.double().numpy(), y) if labelled else x)


def test_a_slight_overlap_is_counted_in_a_warning():
    _, train, test = trained.blobs()
    x, y = (torch.cat([a[:9], b]) for a, b in zip(train, test, strict=True))
    held = torch.cat([x, 1.01 * x[9:]]), torch.cat([y, y[9:]])
    with pytest.warns(UserWarning, match="About 9 of the 617 .* off by that share"):
        copy.copy(trained.blobs_posterior()).calibrate(held)


@pytest.mark.filterwarnings("ignore:The held-out labels")
def test_examples_of_weight_zero_were_not_seen_and_those_of_an_update_were():
    model, _, (x, y) = trained.blobs()
    posterior = trained.fit(model, (x[:200], y[:200]), sample_weight=torch.arange(200) < 100)
    assert posterior.calibrate((x[100:200], y[100:200])).predict(x).held_out_scores is not None
    posterior.update((x[200:], y[200:]), seen=(x[:200], y[:200]), progress=False)
    with pytest.raises(ValueError, match="fitted on"):
        posterior.calibrate((x[200:], y[200:]))


@pytest.mark.parametrize("features", [2, 7, 10, 14])
def test_duplicates_by_nature_are_no_overlap(features):
    def hashes(count):
        x = torch.randint(2, (count, features))
        return hash_examples(x, torch.randint(2, (count,)), None)["seen"]

    for _ in range(50):
        seen = Seen(hashes(500), 0)
        assert not any(seen.overlap(hashes(count), True, 1e-4) for count in (40, 500))
        assert seen.overlap(seen.hashes.flip(0), True, 1e-4)


@pytest.mark.parametrize("kind", ["pos_weight", "labels", "undersampled"])
def test_calibration_mends_a_base_rate(kind, tmp_path):
    x, truth = torch.randn(6000, 3), nn.Linear(3, {"pos_weight": 1, "labels": 2}.get(kind, 3))
    truth.weight.data *= 3
    truth.bias.data = torch.tensor([-3.5, 0.0, -1.5][: len(truth.bias)])
    model = nn.Linear(3, len(truth.bias))
    model.load_state_dict({"weight": truth.weight, "bias": torch.zeros_like(truth.bias)})
    if kind == "undersampled":
        expected, likelihood = truth(x).softmax(1), Categorical()
        y, balanced = (torch.multinomial(f(x).softmax(1), 1)[:, 0] for f in (truth, model))
        train = x[:600], balanced[:600]
    else:
        expected, likelihood = truth(x).sigmoid(), Bernoulli(pos_weight=(-truth.bias).exp())
        y = torch.bernoulli(expected.detach())
        train = x[:600], y[:600]
    posterior = trained.fit(model, train, likelihood, n_samples=16)
    assert (posterior.predict(x).probs - expected).mean(0).abs().max() > 0.15
    posterior.calibrate((x[600:3000], y[600:3000])).save(tmp_path / "saved")
    found = linlap.load(tmp_path / "saved", model).predict(x[3000:]).probs
    assert (found - expected[3000:]).abs().mean(0).max() < 0.03
    torch.testing.assert_close(posterior.module()(x[3000:3005])["probs"], found[:5])


def test_right_base_rates_get_no_offsets():
    assert not any(tuning.calibrate([draw(200, False, False)]).rule.offsets for _ in range(10))


@pytest.mark.filterwarnings("ignore:The held-out labels")
def test_the_advised_number_of_each_class_is_enough():
    def calibrated(each):
        y = torch.arange(100).repeat(each)[torch.randperm(100 * each)]
        p = linlap.Prediction(
            torch.randn(len(y), 100), torch.zeros(2, len(y), 100), Categorical(-1)
        )
        return HeldOut.of(*([(a.distribution, b) for a, b in x] for x in tuning.halves([(p, y)])))

    with pytest.raises(ValueError, match="of each class") as refusal:
        calibrated(17).by_class(0.9)
    assert len(calibrated(18).by_class(0.9)) == 100
    advised = int(re.findall(r"(\d+) held-out examples of each", str(refusal.value))[0])
    halves = torch.rand(2000, 100, advised) < 0.5
    assert (halves.sum(2) >= 9).all(1).float().mean() > 0.98


def test_the_advised_number_accepts_answers_with_half_the_error():
    with pytest.raises(ValueError, match="90% of the time") as refusal:
        HeldOut(dict.fromkeys(("answers", "trials"), torch.zeros(5, 2))).confidence(0.05)
    kept = int(re.findall(r"if (\d+) held-out", str(refusal.value))[0]) // 2

    def accepts():
        answers = torch.stack([torch.ones(kept), torch.bernoulli(torch.full((kept,), 0.025))], 1)
        return HeldOut({"answers": answers, "trials": answers}).confidence(0.05) < 1

    assert sum(map(bool, (accepts() for _ in range(400)))) > 0.87 * 400


def test_calibration_refuses_what_memory_cannot_hold_before_it_predicts_it(monkeypatch):
    monkeypatch.setattr(devices, "_SMALL_BYTES", 10**4 * 6)
    monkeypatch.setattr(devices, "available_memory", lambda *_: 100 * 16 * 3 * 4 * 4)
    with pytest.raises(MemoryError, match="Pass at most 100 of them"):
        trained.blobs_posterior().calibrate(trained.blobs()[2])
