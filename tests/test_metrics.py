import itertools
import json
import math
import re
from dataclasses import replace

import pytest
import torch
from scipy.ndimage import gaussian_filter
from scipy.stats import binom, binomtest
from torch.nn import functional as F

import linlap
from linlap import Prediction, calibration, joint, metrics, plots, robustness, shifts
from linlap.calibration import tuning
from linlap.likelihoods import Categorical, Gaussian

import trained


def classifier(examples, temperature=1.0, spread=1.0):
    """A prediction, and labels drawn from that prediction with this temperature and spread."""
    size = 3 * torch.rand(examples, 1)
    prediction = Prediction(
        3 * torch.randn(examples, 4), size * torch.randn(8, examples, 4), Categorical(-1)
    )
    return prediction, prediction.adjusted(temperature, spread).probs.multinomial(1)[:, 0]


def test_marginal_scores_match_their_definitions():
    prediction, y = classifier(500)
    result = metrics.score(prediction, y)
    for scores, probs in (
        (result.linlap, prediction.probs),
        (result.plain, prediction.mean.softmax(1)),
    ):
        losses = F.nll_loss(probs.log(), y, reduction="none")
        confidence, correct = probs.amax(1), (probs.argmax(1) == y).float()
        bins = [(confidence > b / 15) & (confidence <= (b + 1) / 15) for b in range(15)]
        expected = {
            "accuracy": correct.mean(),
            "nll": losses.mean(),
            "brier": (probs - F.one_hot(y)).square().sum(1).mean(),
            "ece": sum((confidence[b] - correct[b]).sum().abs() for b in bins) / 500,
        }
        for name, value in expected.items():
            assert scores[name] == pytest.approx(float(value), rel=1e-4)
        assert scores["nll"].error == pytest.approx(float(losses.std()) / 500**0.5, rel=0.01)
    for kappa in joint.KAPPAS:
        expected = -10 * (kappa - 1) * result.plain["nll"]
        assert result.plain[f"joint_ll_{kappa}"] == pytest.approx(expected, rel=0.03)
    assert (
        json.loads(json.dumps(result.to_dict()))["linlap"]["nll"]["value"] == result.linlap["nll"]
    )


def test_regression_scores():
    prediction = Prediction(torch.zeros(4000), torch.ones(2, 4000), Gaussian(1.0))
    result = metrics.score(prediction, 2**0.5 * torch.randn(4000))
    assert result.linlap["rmse"] == pytest.approx(2**0.5, abs=0.05)
    assert result.linlap["coverage"] == pytest.approx(0.9, abs=0.015)
    assert result.plain["coverage"] == pytest.approx(0.755, abs=0.02)


def test_dyadic_score_matches_enumeration():
    table = torch.rand(300, 1, 5).log().double()
    pairs = torch.tensor(list(itertools.combinations(range(300), 2)))
    expected = sum(
        binom.pmf(n, 10, 0.5)
        * (n * table[pairs[:, 0]] + (10 - n) * table[pairs[:, 1]]).exp().mean(2).log().mean()
        for n in range(11)
    )
    assert joint.dyadic(table, 2)[0] == pytest.approx(float(expected), rel=0.01)


def test_joint_standard_error_describes_its_scatter():
    scores = torch.tensor([joint.dyadic(torch.rand(60, 1, 3).log(), 3) for _ in range(40)])
    assert 0.6 < scores[:, 0].std() / scores[:, 1].mean() < 1.3


def test_views_expose_noise_that_is_tied_to_the_input():
    prediction, y = classifier(200)
    result = metrics.score(prediction, y, views=[prediction] * 10)
    assert result.linlap["views_ll_2"] == pytest.approx(result.linlap["joint_ll_2"], rel=0.03)
    assert result.control["joint_ll_2"] == pytest.approx(result.linlap["joint_ll_2"], rel=0.15)
    # With ten unrelated views, no repeat tells anything about another.
    assert result.control["views_ll_2"] == pytest.approx(-10 * result.linlap["nll"], rel=0.05)


def test_evaluate_in_batches_equals_one_prediction():
    model, train, (x, y) = trained.digits()
    posterior = trained.fit_fixed(model, train, n_samples=4)
    found = linlap.evaluate(posterior, (x[:300], y[:300]), progress=False)
    expected = metrics.score(posterior.predict(x[:300]), y[:300])
    assert {name: found.linlap[name] for name in expected.linlap} == pytest.approx(
        expected.linlap, rel=1e-4
    )
    assert "joint LL over views, kappa 5" in str(found)
    assert "views_ll_2" not in linlap.evaluate(posterior, (x[:9], y[:9]), views=None).linlap


def test_calibration_recovers_the_noise_and_the_spread():
    prediction = Prediction(
        torch.zeros(4000), torch.rand(4000) ** 2 * torch.ones(2, 4000), Gaussian(0.2)
    )
    y = prediction.adjusted(2.0, 3.0).total_variance.sqrt() * torch.randn(4000)
    assert calibration.tune([(prediction, y)]) == pytest.approx((2.0, 3.0), rel=0.15)


def test_calibration_objectives_trade_the_nll_against_the_joint_score(monkeypatch):
    prediction, y = classifier(400, temperature=1.8, spread=0.5)
    scores = {
        objective: metrics.score(
            prediction.adjusted(*calibration.tune([(prediction, y)], objective)), y
        )
        for objective in ("nll", "joint")
    }
    best_temperature = min(
        F.cross_entropy(prediction.mean / t, y) for t in torch.linspace(1, 3, 41)
    )
    # The spread is of no use to these labels, and keeping some of it costs 0.4%.
    assert scores["nll"].linlap["nll"] < 1.005 * best_temperature
    assert (
        scores["nll"].linlap["nll"] < scores["joint"].linlap["nll"] < scores["joint"].plain["nll"]
    )
    assert scores["joint"].linlap["joint_ll_3"] > scores["nll"].linlap["joint_ll_3"]
    # That cost is the whole gap: without it the search finds the best temperature's NLL.
    monkeypatch.setattr(tuning, "_NARROWING_COST", 0)
    narrowed = prediction.adjusted(*calibration.tune([(prediction, y)]))
    assert -narrowed.log_prob(y).mean() < best_temperature + 1e-3


def test_calibrate_changes_the_posteriors_predictions_once():
    model, train, (x, y) = trained.blobs()
    posterior = trained.fit_fixed(model, train)
    before = posterior.predict(x)
    after = posterior.calibrate((x, y)).predict(x)
    assert after.log_prob(y).mean() > before.log_prob(y).mean() + 0.01
    assert torch.equal(after.mean, before.mean)
    assert torch.equal(posterior.calibrate((x, y)).predict(x).probs, after.probs)


def test_auroc_counts_the_pairs_in_order():
    inside, outside = classifier(200)[0], classifier(150)[0].adjusted(spread=3.0)
    found = robustness.out_of_distribution(inside, outside)
    pairs = outside.mutual_information[:, None] > inside.mutual_information
    assert found["mutual information"].auroc == pytest.approx(float(pairs.float().mean()), abs=1e-4)
    assert found["plain"].auroc.error == pytest.approx(math.sqrt((1 / 200 + 1 / 150) / 12), rel=0.1)


def test_the_free_scores_and_their_paired_leads_match_their_definitions():
    inside, outside = (
        replace(classifier(n)[0], features=torch.randn(n, 5) + shift)
        for n, shift in ((60, 1), (50, 0))
    )
    found = robustness.out_of_distribution(inside, outside)
    known, new = (F.normalize(p.features.double()) for p in (inside, outside))
    among = (known[:, None] - known).norm(dim=2).fill_diagonal_(math.inf).amin(1)
    values = {
        "neighbour": (among, (new[:, None] - known).norm(dim=2).amin(1)),
        "energy": tuple(-p.mean.logsumexp(1) for p in (inside, outside)),
    }
    pairs = {name: (out[:, None] > own).double() for name, (own, out) in values.items()}
    for name, (own, out) in values.items():
        assert found[name].auroc == pytest.approx(float(pairs[name].mean()))
        # Three of the 60 familiar inputs may be flagged.
        assert found[name].flagged() == pytest.approx(
            float((out > own.sort().values[-4]).double().mean())
        )
    gaps, lead = pairs["neighbour"] - pairs["energy"], found["neighbour"].lead(found["energy"])
    variance = gaps.mean(0).var(correction=0) / 60 + gaps.mean(1).var(correction=0) / 50
    assert (lead, lead.error) == pytest.approx((float(gaps.mean()), float(variance.sqrt())))


def test_a_constant_signal_is_as_good_as_guessing():
    inside, outside = (Prediction(torch.randn(n), torch.randn(4, n), Gaussian(1.0)) for n in (9, 7))
    found = robustness.out_of_distribution(inside, outside)
    assert (found["plain"].auroc, found["plain"].flagged()) == (0.5, 0) and "energy" not in found


def test_the_reliability_diagram_has_equal_masses_where_confidences_crowd():
    logits = torch.linspace(2, 12, 300)[:, None] * torch.tensor([1.0, 0.0])
    y = (torch.arange(300) % 7 == 0).long()
    prediction = Prediction(logits, torch.zeros(2, 300, 2), Categorical(-1))
    line, _, (bars,) = plots.reliability(metrics.score(prediction, y)).containers[0]
    right = (1 - y).view(15, 20).sum(1).numpy()
    assert line.get_xdata() == pytest.approx(prediction.probs[:, 0].view(15, 20).mean(1), abs=2e-3)
    assert line.get_ydata() == pytest.approx(right / 20, abs=0.05)
    for segment, share in zip(bars.get_segments(), line.get_ydata(), strict=True):
        exact = binomtest(round(20 * share), 20).proportion_ci(method="wilson")
        assert segment[:, 1] == pytest.approx(tuple(exact), abs=0.04)


def words(result):
    return " ".join(result.verdict.split())


def test_a_joint_score_is_a_gain_only_beyond_the_noise_control():
    logits, shared = torch.zeros(400, 2), 3 * torch.randn(16, 400, 2)
    prediction, y = Prediction(logits, shared, Categorical(-1)), torch.randint(2, (400,))
    result = metrics.score(prediction, y, views=[prediction] * 10)
    assert result.linlap["joint_ll_5"] > result.plain["joint_ll_5"] + 10
    assert "better in joint score over views" in words(result)
    assert "Its joint score on repeats is no gain" in words(result)
    unrelated = [replace(prediction, deviations=3 * torch.randn(16, 400, 2)) for _ in range(10)]
    assert "better in joint" not in words(metrics.score(prediction, y, views=unrelated))


def test_the_verdict_sets_temperature_scaling_beside_a_default():
    prediction, y = classifier(2000, temperature=2.5)
    best = min(F.cross_entropy(prediction.mean / t, y) for t in torch.linspace(1, 5, 81))
    said = re.search(r"does better: its NLL is (\S+),", words(metrics.score(prediction, y)))
    assert float(said[1]) == pytest.approx(float(best), rel=0.01)


def test_the_plain_network_answers_as_many_as_linlap_accepts():
    prediction, y = classifier(3000, temperature=0.4)
    tuned = tuning.calibrate([(prediction[:2000], y[:2000])]).of(prediction[2000:])
    confidence, answers = prediction.mean[2000:].softmax(1).max(1)
    surest = confidence.topk(int(tuned.accepted().sum())).indices
    expected = float((answers != y[2000:])[surest].float().mean())
    assert metrics.score(tuned, y[2000:]).plain["accepted_error"] == pytest.approx(expected) != 0


def test_risk_is_the_error_rate_of_the_most_confident():
    prediction, y = classifier(200)
    coverage, risk = robustness.risk_coverage(metrics.score(prediction, y))["linlap"]
    confidence, guess = prediction.probs.max(1)
    top = confidence.topk(120).indices
    assert (coverage[119], risk[119]) == pytest.approx(
        (0.6, float((guess != y)[top].float().mean()))
    )


def test_shifts():
    images = torch.rand(20, 2, 9, 12)
    expected = gaussian_filter(images.numpy(), (0, 0, 1, 1), mode="nearest", truncate=3)
    torch.testing.assert_close(shifts.blur(images, 1.0), torch.from_numpy(expected))
    assert (shifts.add_noise(images, 0.5) - images).std() == pytest.approx(
        0.5 * float(images.std()), rel=0.05
    )
    assert torch.equal(shifts.translate(images, 1, -2)[..., 1:, :-2], images[..., :-1, 2:])
    assert len(torch.stack(shifts.mirrored_views(images)).unique(dim=0)) == 10


def test_anchors_from_many_batches_share_their_calls_and_keep_their_targets():
    posterior, (x, y), anchors = trained.blobs_posterior(), trained.blobs()[2], []
    x, y = x.repeat(4, 1), y.repeat(4)

    def views(inputs):
        anchors.append(inputs)
        return [inputs] * 10

    found = linlap.evaluate(posterior, (x, y), views=views, progress=False)
    assert [len(inputs) for inputs in anchors] == [200]
    targets = y[(anchors[0][:, None] == x).all(-1).int().argmax(1)]
    together = posterior.predict(anchors[0])
    expected = metrics.score(together, targets, views=[together] * 10)
    for column in ("plain", "linlap"):
        assert getattr(found, column)["views_ll_2"] == pytest.approx(
            getattr(expected, column)["views_ll_2"], rel=1e-4
        )
