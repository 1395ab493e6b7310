"""The error on new inputs, estimated without labels: by default, and by `calibrate(inputs)`."""

import copy
import warnings

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import linlap
from linlap import Prediction
from linlap.calibration.softening import Baseline
from linlap.laplace.posterior import predictive_of
from linlap.likelihoods import Categorical
from linlap.rule import Rule

import trained


def doubt(probs):
    return float(1 - probs.detach().amax(1).mean())


def advises_calibrate(posterior, data):
    verdict = linlap.evaluate(posterior, data, progress=False).verdict
    return "no way to estimate" in " ".join(verdict.split())


@pytest.mark.parametrize("inputs", [0, 1000])
def test_a_network_that_has_memorised_its_data_gets_most_of_a_temperatures_gain(inputs):
    model, _, (x, y) = trained.memoriser()
    posterior = copy.copy(trained.memoriser_posterior())
    if inputs:
        posterior.calibrate(x[:inputs])
    logits, found = model(x).detach().double(), posterior.predict(x)
    plain, *scaled = (float(F.cross_entropy(logits / t, y)) for t in torch.arange(1, 6, 0.1))
    assert min(scaled) < 0.8 * plain
    assert -found.log_prob(y).mean() < min(scaled) + 0.25 * (plain - min(scaled))
    error = float((found.probs.argmax(1) != y).float().mean())
    assert abs(doubt(found.probs) - error) < (error - doubt(logits.softmax(1))) / 2
    assert not advises_calibrate(posterior, (x[:50], y[:50]))


def test_the_baseline_has_the_networks_error_and_doubt_on_the_examples_that_count():
    model, (x, y), _ = trained.blobs()
    labels, weight = y.where(torch.arange(96) >= 10, -100), 3.0 * (torch.arange(96) < 80)
    posterior = trained.fit(model, (x, labels), sample_weight=weight, n_samples=4)
    baseline, probs = predictive_of(posterior).fitted.baseline, model(x[10:80]).softmax(1)
    assert baseline.error == pytest.approx(float((probs.argmax(1) != y[10:80]).float().mean()))
    assert baseline.doubt == pytest.approx(doubt(probs), rel=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_the_softened_rule_doubts_as_much_as_is_asked_and_never_less_than_before(seed):
    torch.manual_seed(seed)
    f, deviations = 6 * torch.randn(200, 5), torch.randn(8, 200, 5) * (1 + seed)
    baseline = Baseline(Rule(reach=1e3).widened(0.05 + 0.3 * seed), 0.0, 0.0)
    before = Prediction(f, deviations, Categorical(-1), rule=baseline.rule)
    assert baseline.softened([before], doubt(before.probs) - 0.01) == (baseline.rule, 1.0)

    wanted = doubt(before.probs) + 0.1
    rule, temperature = baseline.softened([before[:70], before[70:]], wanted)
    draws = torch.einsum("jk,knc->jnc", torch.randn(4000, 8), deviations).double() / 8**0.5
    probs = (1 - rule.plain) * ((f + rule.width * draws) / temperature).softmax(-1).mean(0)
    probs += rule.plain * (f / temperature).softmax(1)
    assert doubt(probs) == pytest.approx(wanted, abs=0.005)
    assert temperature > 1 and baseline.rule.width < rule.width <= 1


def test_counted_errors_only_lower_the_estimate_and_must_show_overconfidence():
    baseline, doubts = Baseline(Rule(), error=0.01, doubt=0.02), torch.full((10_000,), 0.1)
    by_doubt = baseline.estimate(doubts)
    assert by_doubt == pytest.approx(0.01 + 2.8 * 0.08 - 0.04)
    found = [baseline.estimate(doubts, torch.arange(10_000) < n) for n in (5000, 1600, 1200)]
    assert found == pytest.approx([by_doubt, 0.16 + (0.16 * 0.84) ** 0.5 / 100, 0.1], abs=1e-5)


def test_a_network_with_few_errors_is_left_as_it_is():
    y = torch.arange(1300) % 3
    x = torch.randn(1300, 4) + 3.8 * F.one_hot(y, 4)
    model = trained.train(nn.Linear(4, 3), x[:300], y[:300], F.cross_entropy)
    posterior = trained.fit(model, (x[:300], y[:300]), n_samples=16)
    before = posterior.predict(x[300:]).probs
    assert posterior.temperature == 1
    assert torch.equal(posterior.calibrate(x[300:]).predict(x[300:]).probs, before)


def test_midpoints_that_belong_to_another_class_are_not_believed():
    """The classes are levels of noise, and the mean of two loud signals lies between them."""
    y = torch.arange(1300) % 2
    x = torch.randn(1300, 100) * (1 + y[:, None])
    model = trained.Net(lambda net, x: net.head(x.std(1, keepdim=True) - 1.4), head=nn.Linear(1, 2))
    model.head.load_state_dict({"weight": torch.tensor([[-8.0], [8]]), "bias": torch.zeros(2)})
    loud = (x[1:300:2] + x[301:600:2]) / 2
    assert doubt(model(loud).softmax(1)) > 0.2 > 50 * doubt(model(x).softmax(1))
    posterior = trained.fit(model, (x[:300], y[:300]), n_samples=8)
    assert posterior.temperature == 1 and advises_calibrate(posterior, (x[300:350], y[300:350]))


def test_token_ids_keep_the_rule_and_the_verdict_asks_for_calibrate():
    ids = torch.randint(40, (400, 3))
    y = (ids[:, 0] % 2).where(torch.rand(400) < 0.7, 1 - ids[:, 0] % 2)
    model = nn.Sequential(nn.Embedding(40, 3), nn.Flatten(), nn.Linear(9, 2))
    trained.train(model, ids[:60], y[:60], lambda *pair: 3 * F.cross_entropy(*pair))
    posterior, test = trained.fit(model, (ids[:60], y[:60]), n_samples=8), (ids[60:], y[60:])
    assert posterior.temperature == 1 and advises_calibrate(posterior, test)
    before = posterior.predict(test[0]).log_prob(test[1]).mean()
    assert posterior.calibrate(test[0]).predict(test[0]).log_prob(test[1]).mean() > before + 0.05
    assert not advises_calibrate(posterior, test)


@pytest.mark.parametrize("fault", ["raises", "nan"])
def test_a_model_that_refuses_midpoints_is_fitted_all_the_same(fault):
    def run(net, x):
        off = ((x.norm(dim=1) - 1).abs() > 1e-5)[:, None]
        if fault == "raises" and off.any():
            raise ValueError("Directions have unit length.")
        return net.head(x).masked_fill(off, torch.nan)

    x, y = trained.blobs()[1]
    model = trained.Net(run, head=nn.Linear(4, 3))
    trained.train(model, F.normalize(x), y, F.cross_entropy, 20)
    posterior = trained.fit(model, (F.normalize(x), y), n_samples=4)
    assert posterior.temperature == 1 and posterior.predict(F.normalize(x)).probs.isfinite().all()


def test_the_default_is_what_other_calls_start_from_and_return_to(tmp_path):
    model, train, (x, y) = trained.memoriser()
    default = trained.memoriser_posterior()
    copy.copy(default).calibrate((x[:200], y[:200].roll(1))).save(tmp_path / "posterior")
    loaded, fresh = linlap.load(tmp_path / "posterior", model), copy.copy(default)
    again, once = (p.calibrate(x[:200]).predict(x[:20]).probs for p in (loaded, fresh))
    assert torch.equal(again, once)
    with pytest.warns(UserWarning, match="tell too little"):
        few = copy.copy(default).calibrate((x[:10], y[:10]))
    updated = fresh.update((train[0][:6], train[1][:6]), seen=train, progress=False)
    assert default.temperature > 1.3
    for other in (few, updated, default.compressed(x[:200])):
        assert other.temperature == pytest.approx(default.temperature, rel=0.35)


class Stream(IterableDataset):
    """It can be read only once."""

    def __init__(self, x):
        self.rows = iter(x)

    def __iter__(self):
        return self.rows


FORMS = {
    "array": lambda x: x.numpy(),
    "frame": lambda x: pd.DataFrame(x.numpy()),
    "tuple": lambda x: (x,),
    "dict": lambda x: {"x": x},
    "data set": TensorDataset,
    "loader": lambda x: DataLoader(TensorDataset(x), 17, shuffle=True),
    "loader of dicts": lambda x: DataLoader([{"x": row} for row in x], 17),
    "generator": lambda x: (batch for batch in x.split(17)),
    "stream": Stream,
}


@pytest.mark.parametrize("form", FORMS)
def test_inputs_in_any_form_calibrate_alike_and_leave_the_random_state(form):
    x = trained.memoriser()[2][0][:100]
    expected = copy.copy(trained.memoriser_posterior()).calibrate(x).predict(x)
    random_state = torch.get_rng_state()
    found = copy.copy(trained.memoriser_posterior()).calibrate(FORMS[form](x)).predict(x)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(found.probs, expected.probs, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        found.held_out.novelty(0.1), expected.held_out.novelty(0.1), atol=0.02, rtol=0
    )


@pytest.mark.filterwarnings("ignore:The held-out labels tell too little")
def test_a_models_two_inputs_are_not_taken_for_inputs_and_targets():
    class Two(nn.Linear):
        def forward(self, x, shift):
            return super().forward(x) + shift[:, None]

    x, shift, y = torch.randn(90, 2), torch.randn(90), torch.randn(90, 1)
    posterior = trained.fit_fixed(Two(2, 1), (x, shift, y), "regression", noise_std=1.0)
    x = -x
    for inputs in ((x, shift), TensorDataset(x, shift)):
        with pytest.raises(ValueError, match="needs labels"):
            posterior.calibrate(inputs).predict((x, shift)).interval(conformal=True)
    for examples in (((x, shift), y), (x, shift, y), TensorDataset(x, shift, y)):
        assert len(posterior.calibrate(examples).predict((x, shift)).interval(conformal=True)) == 2


def test_what_needs_labels_says_so():
    _, _, (x, y) = trained.blobs()
    posterior = copy.copy(trained.blobs_posterior()).calibrate((x, y)).calibrate(x)
    found = posterior.predict(x)
    calls = found.sets, found.accepted, lambda: found.sets(by_class=True)
    for call in (*calls, lambda: posterior.calibrate(x, "joint")):
        with pytest.raises(ValueError, match="needs labels"):
            call()
    result = linlap.evaluate(posterior, (x, y))
    assert list(result.decisions) == ["unfamiliar"] and not result.scaled
    with pytest.raises(ValueError, match="at least 10"):
        posterior.calibrate(x[:5])


def test_for_tokens_the_inputs_only_prepare_unfamiliar_and_padding_does_not_count():
    class Tagger(nn.Linear):
        def forward(self, x, attention_mask):
            return super().forward(x)

    x, mask = torch.randn(600, 4, 2), (torch.arange(4) < 2).expand(600, 4)
    x[:, 2:] = 0  # where the network is least sure
    model = Tagger(2, 3, bias=False)
    model.weight.data *= 10
    labels = model(x, mask).argmax(-1).where(mask, -100)
    inputs = {"x": x, "attention_mask": mask}
    with warnings.catch_warnings(action="ignore"):
        posterior = trained.fit_fixed(model, (inputs | {"x": 1.01 * x}, labels))
    with pytest.warns(UserWarning, match="leave the probabilities"):
        found = posterior.calibrate(inputs).predict(inputs)
    assert found.unfamiliar(0.2)[mask].float().mean() == pytest.approx(0.2, abs=0.06)


def test_a_graph_without_labels_prepares_unfamiliar_for_its_nodes():
    class Graph(nn.Linear):
        def forward(self, x, edges):
            return super().forward(x.index_add(0, edges[0], x[edges[1]]))

    x, edges, model = torch.randn(80, 3), torch.randint(80, (2, 100)), Graph(3, 2)
    posterior = trained.fit_fixed(model, ((x, edges), model(x, edges).argmax(1)))
    flags = [
        posterior.calibrate(graphs).predict((x, edges)).unfamiliar(0.2)
        for graphs in ((x, edges), [(x, edges)])
    ]
    assert torch.equal(*flags) and 5 <= flags[0].sum() <= 30
