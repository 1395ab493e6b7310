"""`calibrate`, conformal prediction and the verdict."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

import linlap
from linlap import Prediction, calibration, metrics
from linlap.calibration import tuning
from linlap.likelihoods import Bernoulli, Categorical, Gaussian, Poisson
from linlap.rule import Rule

import trained

pytestmark = pytest.mark.filterwarnings("ignore:The held-out labels tell too little")


def wrong_model(kind, n):
    """A prediction that is overconfident about its targets."""
    shape = {"tokens": (n, 3, 4), "outputs": (n, 2), "counts": (n,)}.get(kind, (n, 4))
    truth = torch.randn(shape)
    mean, deviations = 2 * truth + 0.5 * torch.randn(shape), 0.2 * torch.randn(2, *shape)
    if kind in ("classes", "tokens"):
        y = torch.distributions.Categorical(logits=truth).sample()
        return Prediction(mean, deviations, Categorical(class_axis=-1)), y
    if kind == "multi-label":
        return Prediction(mean, deviations, Bernoulli()), torch.bernoulli(truth.sigmoid()).long()
    if kind == "counts":
        return Prediction(truth + 4, deviations, Poisson()), torch.poisson((mean + 4).exp())
    y = mean + torch.randn(shape) ** 3 * torch.tensor([0.1, 5.0])
    return Prediction(mean, deviations, Gaussian(0.3)), y


def covered(prediction, y, level):
    if not prediction.likelihood.classifies:
        lower, upper = prediction.interval(level, conformal=True)
        return (lower <= y) & (y <= upper)
    sets = prediction.sets(level)
    assert sets.shape == prediction.probs.shape and sets.dtype == torch.bool
    if prediction.likelihood.exclusive:
        return sets.gather(-1, y[..., None]).flatten()
    return (sets | (y == 0)).all(1)


@pytest.mark.parametrize("kind", ["classes", "tokens", "multi-label", "outputs", "counts"])
def test_coverage_over_many_splits_is_that_of_the_order_statistic(kind):
    prediction, y = wrong_model(kind, 300)
    scores, rates = prediction.conformal_scores(y), []
    for _ in range(60):
        order = torch.randperm(300)
        fresh = replace(prediction[order[16:120]], held_out_scores=scores[order[:16]])
        rates.append(covered(fresh, y[order[16:120]], 0.8).double().mean(0))
    # The 14th of 16 scores; the 13th would give 0.76.
    assert torch.stack(rates).mean(0).tolist() == pytest.approx(
        [14 / 17] * 2 if kind == "outputs" else 14 / 17, abs=0.045
    )


def test_the_examples_that_tune_do_not_set_the_threshold():
    prediction, y = wrong_model("outputs", 41)
    found = tuning.calibrate([(prediction, y)])
    every = prediction.adjusted(found.temperature, found.spread).conformal_scores(y)
    kept = torch.isin(every[:, 0], found.scores["conformal"][:, 0])
    assert int(kept.sum()) == 21
    moved = tuning.calibrate([(prediction, y + 100 * kept[:, None])])
    assert (moved.temperature, moved.spread) == (found.temperature, found.spread)


def test_conformal_intervals_follow_the_posteriors_spread():
    prediction = Prediction(torch.zeros(2), torch.tensor([[0.0, 4], [0, -4]]), Gaussian(3.0))
    prediction = replace(prediction, held_out_scores=torch.arange(1.0, 10)[:, None])
    past_rounding = [27 * (1 + 3e-5), 45 * (1 + 3e-5)]
    assert prediction.interval(0.9, conformal=True)[1].tolist() == pytest.approx(past_rounding)
    with pytest.raises(ValueError, match=r"needs 19 labelled examples.*at least 38"):
        prediction.interval(0.95, conformal=True)


def test_sets_are_saved_and_end_when_the_predictions_change(tmp_path):
    model, train, (x, y) = trained.blobs()
    posterior = copy.copy(trained.blobs_posterior())
    with pytest.raises(ValueError, match="calibrate with at least 18"):
        posterior.predict(x).sets(0.9)
    sets = posterior.calibrate((x, y)).predict(x).sets(0.9)
    posterior.save(tmp_path / "posterior")
    loaded = linlap.load(tmp_path / "posterior", model)
    assert torch.equal(loaded.predict(x)[2:9].sets(0.9), sets[2:9])

    result = linlap.evaluate(loaded, (x, y))
    assert result.conformal["size"] == pytest.approx(float(sets.sum(1).float().mean()))
    best = min(F.cross_entropy(model(x) / t, y) for t in torch.logspace(-1, 1, 200))
    assert result.scaled["nll"] == pytest.approx(best.item(), abs=1e-3)
    assert "temperature scaling" in result.verdict

    loaded.temperature = 3.0
    for changed in (loaded, posterior.add_samples(train, 2, progress=False)):
        with pytest.raises(ValueError, match="calibrate"):
            changed.predict(x).sets(0.9)


def test_labels_without_an_error_move_little_and_are_said_to_tell_little():
    logits = 4 * F.one_hot(torch.arange(50) % 2).float()
    prediction = Prediction(logits, torch.randn(8, 50, 2), Categorical(class_axis=-1))
    with pytest.warns(UserWarning, match=r"tell too little.*gets 0 of them wrong"):
        found = tuning.calibrate([(prediction, logits.argmax(1))])
    assert found.temperature > 0.75 and found.spread > 0.5


@pytest.mark.parametrize("blend", [0.0, 0.9])
def test_labels_weigh_the_network_against_its_linear_model(blend):
    (f, gap), deviations = 2 * torch.randn(2, 4000, 5), torch.randn(8, 4000, 5)
    y = torch.distributions.Categorical(logits=(f + blend * gap) / 1.5).sample()
    rule = Rule(blend=0.3, reach=100.0)
    prediction = Prediction(f, deviations, Categorical(-1), rule=rule, gap=gap)
    found = tuning.calibrate([(prediction, y)])
    assert found.rule.blend == pytest.approx(blend, abs=0.12)
    assert found.temperature == pytest.approx(1.5, rel=0.12)
    assert torch.equal(found.applied([(prediction, y)])[0][0].variance, prediction.variance)


def test_calibrating_again_starts_from_the_default():
    _, _, (x, y) = trained.blobs()
    once = copy.copy(trained.blobs_posterior()).calibrate((x, y))
    twice = copy.copy(trained.blobs_posterior()).calibrate((x, y.roll(1))).calibrate((x, y))
    assert torch.equal(once.predict(x).probs, twice.predict(x).probs)
    assert torch.equal(once.module().predict(x).sets(), once.predict(x).sets())


def test_the_spread_survives_labels_that_have_no_use_for_it():
    logits = 2 * torch.randn(1500, 3)
    y = torch.distributions.Categorical(logits=logits).sample()
    deviations = torch.randn(8, 1500, 3) * torch.rand(1500, 1) * 1.5
    prediction = Prediction(logits, deviations, Categorical(class_axis=-1))
    assert calibration.tune([(prediction, y)])[1] > 0.5
    ruled = replace(prediction, rule=Rule(reach=100.0))
    assert tuning.calibrate([(ruled, y)]).rule.width > 0.45


@pytest.mark.parametrize(
    ("spread", "words"),
    [(1.0, "linlap is better in NLL"), (30.0, "worse in NLL"), (0.0, "no gain or loss")],
)
def test_the_verdict_follows_the_paired_differences(spread, words):
    deviations = spread * torch.tensor([[1.0], [-1.0]]).expand(2, 400)
    y = math.sqrt(2) * torch.randn(400)
    result = metrics.score(Prediction(torch.zeros(400), deviations, Gaussian(1.0)), y)
    assert words in " ".join(result.verdict.split())
    assert ("Try calibrate" in " ".join(result.verdict.split())) == (spread != 1)
    assert str(result).endswith(result.verdict)
