"""`accepted`, `unfamiliar` and sets by class: their guarantees, and where they are carried."""

import copy
import csv
import io
import math
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache

import onnxruntime
import pytest
import torch
from torch.nn import functional as F

import linlap
from linlap import Prediction, metrics, plots
from linlap.calibration import tuning
from linlap.cli.csv_writer import prediction_tables, write_csv
from linlap.likelihoods import Bernoulli, Categorical, Gaussian, Poisson
from linlap.likelihoods.decisions import Guarantees, HeldOut

import trained

pytestmark = pytest.mark.filterwarnings("ignore:The held-out labels tell too little")


def classifier(n, kind="classes", bias=0.0, scale=4):
    """An overconfident prediction, and labels."""
    truth = scale * torch.randn((n, 2, 3) if kind == "tokens" else (n, 3)) + bias
    deviations = torch.randn(4, *truth.shape) * torch.rand(truth.shape)
    mean = 1.5 * truth + torch.randn(truth.shape)
    if kind == "multi-label":
        likelihood, y = Bernoulli(), torch.bernoulli(truth.sigmoid()).long()
    else:
        likelihood, y = Categorical(-1), torch.distributions.Categorical(logits=truth).sample()
    return Prediction(mean, deviations, likelihood, n_draws=8), y


def held_out(prediction, y):
    return HeldOut.of(*([(prediction[i::2].distribution, y[i::2])] for i in (0, 1)))


def splits(prediction, y, size, count):
    for _ in range(count):
        rows = torch.randint(len(y), (size,))
        yield prediction.with_held_out(held_out(prediction[rows], y[rows]))


@pytest.mark.parametrize("kind", ["classes", "tokens", "multi-label"])
def test_the_accepted_exceed_the_error_after_at_most_a_tenth_of_the_splits(kind):
    prediction, y = classifier(4000, kind, scale=8 if kind == "multi-label" else 4)
    guesses = (
        (prediction.probs > 0.5).long() if kind == "multi-label" else prediction.probs.argmax(-1)
    )
    wrong = (guesses != y).any(1) if kind == "multi-label" else guesses != y
    assert wrong.float().mean() > 0.13
    answers = [each.accepted(0.1) for each in splits(prediction, y, 800, 150)]
    exceeded = [wrong[accepted].sum() > 0.1 * accepted.sum() for accepted in answers]
    # A tenth, and two standard errors. A threshold at the held-out error itself exceeds in half.
    assert sum(exceeded) / 150 < 0.15
    ranked = wrong.flatten()[prediction.distribution.confidence.flatten().argsort(descending=True)]
    most = (ranked.cumsum(0) <= 0.1 * torch.arange(1, len(ranked) + 1)).sum() / len(ranked)
    assert torch.stack(answers).float().mean() > 0.6 * most


def test_the_threshold_is_the_last_of_a_sequence_of_exact_tests():
    def chance(table, cut):
        wrong = [miss for confidence, miss in table.tolist() if confidence > cut]
        n, k = len(wrong), int(sum(wrong))
        return sum(math.comb(n, i) * 0.1**i * 0.9 ** (n - i) for i in range(k + 1))

    held = held_out(*classifier(400))
    trials, answers = held.scores["trials"], held.scores["answers"]
    past_rounding = trials[:, 0] + 3e-5 * (1 + trials[:, 0].abs())
    cuts = [*sorted(past_rounding.tolist(), reverse=True)[1:], -math.inf]
    start = min(range(len(cuts)), key=lambda i: chance(trials, cuts[i]))
    failed = next(i for i in range(start, len(cuts)) if chance(answers, cuts[i]) > 0.1)
    assert failed > start and float(held.confidence(0.1)) == cuts[failed - 1]


def test_45_right_answers_are_the_fewest_that_accept_and_bad_ones_accept_nothing():
    prediction, _ = classifier(90)
    right = prediction.probs.argmax(1)
    assert prediction.with_held_out(held_out(prediction, right)).accepted().all()
    assert not prediction.with_held_out(held_out(prediction, (right + 1) % 3)).accepted().any()
    with pytest.raises(ValueError, match=r"needs 45 labelled.*there are 44.*at least 90"):
        prediction.with_held_out(held_out(prediction[:88], right[:88])).accepted()


@pytest.mark.parametrize("kind", ["classes", "tokens", "multi-label", "regression"])
def test_false_alarms_are_those_of_the_order_statistic(kind):
    prediction, y = classifier(500, kind)
    if kind == "regression":
        prediction, y = replace(prediction, likelihood=Gaussian(1.0)), torch.randn(500, 3)
    flags = torch.stack([each.unfamiliar(0.2) for each in splits(prediction, y, 20, 200)])
    assert flags.shape[1:] == ((500, 2) if kind == "tokens" else (500,))
    assert flags.float().mean() == pytest.approx(2 / 11, abs=0.025)  # above the 9th of 10


@pytest.mark.parametrize("kind", ["classes", "multi-label"])
def test_sets_by_class_cover_a_rare_class_that_the_others_miss(kind):
    prediction, y = classifier(3000, kind, torch.tensor([2.0, 2, -5]))
    true = y.bool() if kind == "multi-label" else F.one_hot(y).bool()
    together, by_class = [], []
    for each in splits(prediction, y, 1200, 40):
        for rates, sets in ((together, each.sets(0.9)), (by_class, each.sets(0.9, by_class=True))):
            rates.append((sets & true).sum(0) / true.sum(0))
            assert kind == "multi-label" or sets.any(1).all()
    assert torch.stack(together).mean(0)[2] < 0.85
    assert torch.stack(by_class).mean(0).tolist() == pytest.approx([0.915] * 3, abs=0.03)


def test_each_class_has_the_threshold_of_its_own_examples():
    prediction, y = classifier(300)
    probs, guesses = prediction.probs, prediction.probs.argmax(1)
    sets = prediction.with_held_out(held_out(prediction, y)).sets(0.9, by_class=True)
    for label in range(3):
        # A class is in the set if enough of its held-out examples were at least as surprising.
        surprise = torch.where(guesses == label, -1, -probs[:, label])
        own = surprise[1::2][y[1::2] == label]
        chance = (1 + (own >= surprise[:, None] - 1e-6).sum(1)) / (1 + len(own))
        assert torch.equal(sets[::2, label], chance[::2] > 0.1 + 1e-6)


def test_no_set_is_empty_where_the_accuracy_is_above_the_level():
    prediction, y = classifier(400)
    sets = prediction.with_held_out(held_out(prediction, y)).sets(0.3)
    assert torch.equal(sets, F.one_hot(prediction.probs.argmax(1)).bool())


def test_mistakes_get_a_message():
    prediction, y = classifier(60)
    with pytest.raises(ValueError, match="calibrate with at least 38"):
        prediction.unfamiliar()
    known = prediction.with_held_out(held_out(prediction, y.clamp(max=1)))
    with pytest.raises(ValueError, match=r"needs 9 labelled examples of each.*class 2 has 0"):
        known.sets(0.9, by_class=True)
    with pytest.raises(ValueError, match=r"needs 99 labelled.*at least 198"):
        known.unfamiliar(0.01)
    with pytest.raises(ValueError, match="error is a probability"):
        known.accepted(5)
    with pytest.raises(AttributeError, match="for classification"):
        replace(prediction, likelihood=Gaussian(1.0)).accepted()


def test_labels_that_set_the_threshold_do_not_propose_it():
    prediction, y = classifier(200)
    _, [(kept, _)] = tuning.halves([(prediction, y)])
    other = (y + torch.isin(prediction.mean[:, 0], kept.mean[:, 0])) % 3
    found = [tuning.calibrate([(prediction, labels)]).scores for labels in (y, other)]
    assert torch.equal(found[0]["trials"], found[1]["trials"])
    assert not torch.equal(found[0]["answers"], found[1]["answers"])


@cache
def calibrated(name):
    """A posterior, its model, held-out data, and inputs of which the last five are far away."""
    model, train, (x, y) = getattr(trained, name)()
    if name == "blobs":
        posterior = copy.copy(trained.blobs_posterior())
    else:
        posterior = trained.fit(model, train, "regression", n_samples=16)
    inputs = torch.cat([x[:40], 5 * torch.randn(5, x.shape[1])])
    return posterior.calibrate((x, y), progress=False), model, (x, y), inputs


def decisions(prediction):
    found = {"unfamiliar": prediction.unfamiliar(0.1)}
    if prediction.likelihood.classifies:
        return found | {"accepted": prediction.accepted(0.2), "sets": prediction.sets(0.8, True)}
    return found | dict(zip(("lower", "upper"), prediction.interval(0.8, True), strict=True))


def guarantees(name):
    return {"level": 0.8, "false_alarms": 0.1} | {"blobs": {"by_class": True, "error": 0.2}}.get(
        name, {}
    )


@pytest.mark.parametrize("name", ["blobs", "diabetes"])
def test_they_reach_the_file_the_module_and_onnx(name, tmp_path):
    posterior, model, _, x = calibrated(name)
    expected = decisions(posterior.predict(x))
    assert all(
        0 < flags.sum() < flags.numel() for flags in expected.values() if flags.dtype == torch.bool
    )
    posterior.save(tmp_path / "posterior")
    module = linlap.load(tmp_path / "posterior", model).module().deciding(**guarantees(name))
    program = torch.export.export(module, (x[:3],), dynamic_shapes=({0: torch.export.Dim("n")},))
    names = list(module(x))
    converted = torch.onnx.export(program, output_names=names, verbose=False).model_proto
    arrays = onnxruntime.InferenceSession(converted.SerializeToString()).run(
        names, {"input": x.numpy()}
    )
    for outputs in (
        module(x),
        program.module()(x),
        dict(zip(names, map(torch.tensor, arrays), strict=True)),
    ):
        torch.testing.assert_close(
            {key: outputs[key] for key in expected}, expected, atol=1e-3, rtol=1e-3
        )
    with pytest.raises(ValueError, match="needs 999 labelled"):
        module.deciding(false_alarms=0.001)


@pytest.mark.parametrize("name", ["blobs", "diabetes"])
def test_they_reach_the_sheet(name):
    posterior, _, _, x = calibrated(name)
    file, asked = io.StringIO(), Guarantees(**guarantees(name))
    tables = prediction_tables(
        lambda rows: posterior.predict(x[rows]), range(45), False, 0.8, guarantees=asked
    )
    with redirect_stdout(file):
        write_csv(None, tables)
    rows, expected = (
        list(csv.DictReader(io.StringIO(file.getvalue()))),
        decisions(posterior.predict(x)),
    )
    for column in expected.keys() & {"accepted", "unfamiliar"}:
        assert [row[column] == "1" for row in rows] == expected[column].tolist()
    if name == "blobs":
        assert [len(row["set_80"].split("|")) for row in rows] == expected["sets"].sum(1).tolist()
    else:
        assert expected["unfamiliar"][-5:].sum() >= 3  # tanh can saturate, and hide the others
        found = [float(row["conformal_upper_80"]) for row in rows]
        assert found == pytest.approx(expected["upper"][:, 0].tolist(), abs=1e-4)


def test_an_evaluation_scores_them_and_displays_and_logs():
    prediction, y = classifier(1000)
    prediction = prediction.with_held_out(held_out(prediction, y))
    result, accepted = metrics.score(prediction, y), prediction.accepted()
    wrong = prediction.probs.argmax(1) != y
    flags = {
        "accepted": accepted,
        "accepted_error": wrong[accepted],
        "unfamiliar": prediction.unfamiliar(),
    }
    assert result.decisions == pytest.approx({k: float(x.float().mean()) for k, x in flags.items()})
    flat = result.to_dict(flat=True)
    assert flat["decisions/accepted"] == result.decisions["accepted"]
    assert flat["plain/nll"] == result.plain["nll"] and {type(x) for x in flat.values()} == {float}
    text = str(result)
    assert (
        text.index("NLL") < text.index("accepted at") < text.index("joint LL") < text.index("Joint")
    )
    page = replace(result, verdict="<b>")._repr_html_()
    assert page.count("<tr>") == len(result.rows()) and "&lt;b&gt;" in page


@pytest.mark.parametrize("likelihood", [Gaussian(0.5), Poisson()])
def test_the_regression_plots_show_what_intervals_and_errors_give(likelihood):
    mean, deviations = torch.randn(200) + 1, torch.randn(8, 200) * torch.rand(200)
    prediction, y = Prediction(mean, deviations, likelihood), torch.poisson(mean.exp())
    result = metrics.score(prediction, y)
    for level, share in plots.coverage(result).lines[-1].get_xydata()[::6]:
        lower, upper = prediction.interval(level)
        assert share == pytest.approx(float(((lower <= y) & (y <= upper)).float().mean()))
    variance, errors = prediction.total_variance, y - prediction.distribution.location
    widest = variance.topk(20).indices
    expected = [float(x[widest].mean().sqrt()) for x in (variance, errors.square())]
    assert plots.error_against_deviation(result).lines[1].get_xydata()[-1] == pytest.approx(
        expected
    )


def test_accepting_nothing_is_said():
    prediction, y = classifier(400, scale=0.1)
    with pytest.warns(UserWarning, match="Nothing is accepted"):
        assert not prediction.with_held_out(held_out(prediction, y)).accepted().any()
