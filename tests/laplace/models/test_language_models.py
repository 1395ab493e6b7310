"""Hugging Face's language models, with random weights."""

import peft
import pytest
import torch
import transformers as hf

import linlap
from linlap.data.language import labels_need_shift
from linlap.laplace.predictive.lazy import LazyPrediction, one_token_each
from linlap.likelihoods import Tokens

import dense
from trained import fit, mlp, train

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
FAMILIES = {
    "llama": ("LlamaForCausalLM", {"intermediate_size": 8}),
    "roberta": ("RobertaForCausalLM", {"intermediate_size": 8, "is_decoder": True}),
    "opt": ("OPTForCausalLM", {"ffn_dim": 8, "init_std": 0.5}),
    "bloom": ("BloomForCausalLM", {}),
    "bart": ("BartForConditionalGeneration", {"decoder_attention_heads": 2, "init_std": 0.5}),
    "classifier": ("BertForSequenceClassification", {"intermediate_size": 8}),
    "tagger": ("BertForTokenClassification", {"intermediate_size": 8, "num_labels": 3}),
    "experts": (
        "MixtralForCausalLM",
        {"intermediate_size": 8, "num_key_value_heads": 2, "output_router_logits": True},
    ),
}
TASKS = {"encoder-decoder": "SEQ_2_SEQ_LM", "classifier": "SEQ_CLS", "tagger": "TOKEN_CLS"}
VIRTUAL = 2


def tiny(kind, vocabulary=30):
    if kind in FAMILIES:
        name, options = FAMILIES[kind]
        family = getattr(hf, name)
        options = SIZES | options | {"vocab_size": vocabulary, "initializer_range": 0.5}
        return family(family.config_class(**options)).eval()
    if kind == "causal":
        config = hf.GPT2Config(
            vocab_size=vocabulary,
            n_positions=16,
            n_embd=8,
            n_layer=1,
            n_head=2,
            initializer_range=0.5,
        )
        return hf.GPT2LMHeadModel(config).eval()
    if kind == "masked":
        config = hf.DistilBertConfig(
            vocab_size=vocabulary, dim=8, n_layers=1, n_heads=2, hidden_dim=8, initializer_range=0.5
        )
        return hf.DistilBertForMaskedLM(config).eval()
    config = hf.T5Config(
        vocab_size=vocabulary,
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    return hf.T5ForConditionalGeneration(config).eval()


def adapted(model):
    config = peft.LoraConfig(r=1, fan_in_fan_out=True, init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def prompted(kind, method, vocabulary=30):
    options = {"task_type": TASKS.get(kind, "CAUSAL_LM"), "num_virtual_tokens": VIRTUAL}
    config = {
        "prompt": peft.PromptTuningConfig(**options),
        "p-tuning": peft.PromptEncoderConfig(**options, encoder_hidden_size=4),
        "prefix": peft.PrefixTuningConfig(**options),
    }[method]
    return peft.get_peft_model(tiny(kind, vocabulary), config).eval()


def quick_fit(model, batch, likelihood="classification"):
    return fit(model, [batch], likelihood, prior_precision=1.0, n_samples=2)


def plain_nll(posterior, batch):
    return linlap.evaluate(posterior, [batch], progress=False).plain["nll"]


def unlabelled(batch):
    return {name: value for name, value in batch.items() if name != "labels"}


def padded(count, vocabulary=30, length=6):
    ids = torch.randint(1, vocabulary, (count, length))
    mask = torch.arange(length) < torch.randint(3, length + 1, (count, 1))
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


@pytest.mark.filterwarnings("ignore:.*chance")
@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        ("causal", "*c_proj.bias"),
        ("masked", "*lin2.bias"),
        ("encoder-decoder", "decoder*wo.weight"),
    ],
)
def test_the_plain_nll_is_the_models_own_loss(kind, weights):
    model, batch = tiny(kind), padded(12)
    posterior = fit(model, [batch], weights=[weights], prior_precision=1.0, n_samples=2)
    found = linlap.evaluate(posterior, [batch], progress=False).plain["nll"]
    assert found == pytest.approx(model(**batch).loss.item(), rel=1e-4)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(input_ids=ids).logits


def test_an_adapters_probed_curvature_gives_the_dense_variances_and_fixed_point():
    model, ids = Logits(adapted(tiny("causal"))), torch.randint(30, (12, 5))
    posterior = fit(model, (ids, ids), Tokens(shift=True, probes=24), n_samples=512)
    names = list(posterior.prior_std)
    logits, matrix = dense.batched_jacobian(model, names, ids)
    matrix = matrix.view(12, 5, 30, -1)
    curvature = dense.softmax_curvature(
        logits.view(12, 5, 30)[:, :-1].flatten(0, 1), matrix[:, :-1].flatten(0, 1)
    )
    precision = dense.prior_precision(posterior)
    expected = dense.variance(matrix[:3].flatten(1, 2), dense.covariance(curvature, precision))
    assert dense.median_error(posterior.predict(ids[:3]).variance.flatten(1), expected) < 0.15
    trained = torch.cat([model.get_parameter(name).detach().flatten() for name in names])
    gamma = (curvature @ dense.covariance(curvature, precision)).trace()
    assert float(precision @ trained.double() ** 2) == pytest.approx(float(gamma), rel=0.1)


def test_without_an_adapter_the_mode_is_solved_for_or_said_to_be_a_stand_in(monkeypatch):
    x = torch.randint(20, (60, 6))
    y = (x + torch.randint(3, x.shape)) % 20
    model = torch.nn.Sequential(torch.nn.Embedding(20, 5), mlp(5, 8, 20))
    train(model, x, y, lambda logits, y: torch.nn.functional.cross_entropy(logits.mT, y))
    exact, probed = (fit(model, (x, y), Tokens(probes=n), prior="isotropic") for n in (0, 32))
    assert probed.prior_precision == pytest.approx(exact.prior_precision, rel=0.2)
    assert dense.median_error(probed.predict(x[:9]).variance, exact.predict(x[:9]).variance) < 0.25
    monkeypatch.setattr("linlap.laplace.inference.preparation._MODE_OUTPUTS", 100)
    with pytest.warns(UserWarning, match="7,200 logits.*trained weights stand in"):
        fit(model, (x, y), Tokens(probes=4), n_samples=4)


@pytest.mark.filterwarnings("ignore:.*chance")
def test_a_large_vocabulary_is_predicted_one_sequence_at_a_time(tmp_path):
    model, batch = adapted(tiny("causal", 1200)), padded(24, 1200)
    fit(model, [batch], n_samples=4).calibrate([padded(40, 1200)]).save(tmp_path / "posterior")
    posterior = linlap.load(tmp_path / "posterior", model)
    assert posterior.converged and posterior.likelihood.is_large
    inputs = {name: batch[name][:3] for name in ("input_ids", "attention_mask")}
    deferred = posterior.predict(inputs)
    whole = deferred[:]
    assert type(whole) is linlap.Prediction and whole.entropy.shape == (3, 6)
    for name in ("mean", "probs", "entropy", "mutual_information", "variance", "samples"):
        torch.testing.assert_close(
            getattr(deferred, name), getattr(whole, name), atol=1e-4, rtol=1e-3
        )
    labels = batch["labels"][:3]
    torch.testing.assert_close(deferred.log_prob(labels), whole.log_prob(labels), atol=1e-4, rtol=0)
    assert deferred.sets(0.9).shape == (3, 6, 1200)
    assert torch.equal(deferred.unfamiliar(0.3), whole.unfamiliar(0.3))


class OwnLoss(torch.nn.Embedding):
    def __init__(self, shift, loss):
        super().__init__(30, 30)
        self.shift, self.loss = shift, loss

    def forward(self, input_ids, labels=None):
        logits = super().forward(input_ids)
        if labels is None:
            return logits
        scored, labels = (logits[:, :-1], labels[:, 1:]) if self.shift else (logits, labels)
        return self.loss(torch.nn.functional.cross_entropy(scored.mT, labels), logits), logits


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        lambda nll, logits: nll + logits.logsumexp(-1).square().mean(),
        lambda nll, logits: nll - 5,
        lambda nll, logits: nll * 24,
        lambda nll, logits: nll / 8 + 1,
    ],
    ids=["z-loss", "bonus", "sum", "accumulated"],
)
def test_the_shift_is_found_whatever_is_added_to_the_loss(shift, loss):
    for favourite in (0.0, 20.0) * 5:
        model, (ids, labels) = OwnLoss(shift, loss), torch.randint(30, (2, 4, 6))
        model.weight.data[:, 3] += favourite  # the likeliest token at every position
        assert labels_need_shift(model, ids, labels, model(ids).detach(), -100) is shift


def test_the_shift_is_found_in_a_mixture_of_experts():
    model = tiny("experts")
    model.router_aux_loss_coef = 1.0
    for _ in range(10):
        batch = padded(4)
        inputs = unlabelled(batch)
        logits = model(**inputs).logits.detach()
        assert labels_need_shift(model, inputs, batch["labels"], logits, -100)


@pytest.mark.filterwarnings("ignore:.*chance")
@pytest.mark.parametrize("method", ["prompt", "p-tuning", "prefix"])
@pytest.mark.parametrize("kind", ["llama", "encoder-decoder", "classifier"])
def test_with_a_learnt_prompt_the_plain_nll_is_the_models_own_loss(kind, method):
    model, batch = prompted(kind, method, 5), padded(4, 5, length=4)
    if kind == "classifier":
        batch["labels"] = torch.arange(4) % 2
    found = plain_nll(quick_fit(model, batch), batch)
    assert found == pytest.approx(model(**batch).loss.item(), rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*chance")
@pytest.mark.parametrize("soft", [False, True])
def test_a_prompted_taggers_labels_belong_to_the_real_tokens(soft):
    model, batch = prompted("tagger", "prompt"), padded(6)
    batch["labels"] = torch.randn(6, 6, 3).softmax(2) if soft else torch.randint(3, (6, 6))
    logits = model(**unlabelled(batch)).logits[:, VIRTUAL:]
    expected = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), batch["labels"].flatten(0, 1)
    )
    assert plain_nll(quick_fit(model, batch), batch) == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*chance", "ignore:The held-out labels")
@pytest.mark.parametrize("vocabulary", [5, 1000])
def test_a_prompt_tuned_posterior_is_saved_calibrated_and_scored(vocabulary, tmp_path):
    model, batch = prompted("llama", "prompt", vocabulary), padded(24, vocabulary, length=3)
    fitted = quick_fit(model, batch, Tokens(probes=2) if vocabulary > 5 else "classification")
    fitted.calibrate([padded(24, vocabulary, length=7)], progress=False).save(
        tmp_path / "posterior"
    )
    posterior = linlap.load(tmp_path / "posterior", model)
    batch = padded(4, vocabulary, length=8)
    assert plain_nll(posterior, batch) == pytest.approx(model(**batch).loss.item(), rel=1e-4)
    prediction, labels = posterior.predict(unlabelled(batch)), batch["labels"]
    assert prediction.probs.shape == (4, VIRTUAL + 8, vocabulary)
    chosen = prediction.probs[:, VIRTUAL - 1 : -1].gather(2, labels.clamp(min=0)[..., None])[..., 0]
    expected = torch.nn.functional.pad(chosen.log() * (labels >= 0), (VIRTUAL - 1, 1))
    torch.testing.assert_close(prediction.log_prob(labels), expected, atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="2 virtual tokens need labels of shape"):
        prediction.log_prob(labels[:, 1:])


@pytest.mark.filterwarnings("ignore:.*chance")
def test_labels_may_cover_the_virtual_tokens_and_a_prompts_length_may_be_given():
    model, batch = prompted("llama", "prompt", 5), padded(4, 5)
    expected = pytest.approx(model(**batch).loss.item(), rel=1e-4)
    covering = batch | {
        "labels": torch.nn.functional.pad(batch["labels"], (VIRTUAL, 0), value=-100)
    }
    assert plain_nll(quick_fit(model, covering), covering) == expected
    ids = batch["input_ids"]
    own = torch.nn.Sequential(torch.nn.ConstantPad1d((3, 0), 1), torch.nn.Embedding(30, 30))
    posterior = quick_fit(own, (ids, ids), Tokens(shift=True, virtual_tokens=3))
    expected = torch.nn.functional.cross_entropy(own(ids)[:, 2:-1].mT, ids).item()
    assert plain_nll(posterior, (ids, ids)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("method", "length"),
    [("prompt", 5), ("prompt", 7), ("prompt", 6 - VIRTUAL), ("prefix", 6 - VIRTUAL), (None, 4)],
)
def test_labels_of_another_length_are_refused(method, length):
    model = prompted("llama", method) if method else tiny("llama")
    with pytest.raises(ValueError, match=r"need (labels|targets) of shape \(\d+, 6\)"):
        quick_fit(model, padded(6) | {"labels": torch.randint(30, (6, length))})


def test_a_likelihood_without_virtual_tokens_is_recorded_as_in_earlier_files():
    options = {"class_axis": -1, "ignore_index": -100, "shift": True, "probes": 0}
    assert Tokens(**options).options() == options


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *[(kind, None) for kind in ("causal", "llama", "roberta", "opt", "bloom", "bart")],
        *[(kind, "prompt") for kind in ("causal", "roberta", "encoder-decoder")],
        ("llama", "p-tuning"),
        ("causal", "prefix"),
        ("encoder-decoder", "prefix"),
    ],
)
def test_multiple_choice_gives_each_prompt_the_logits_it_has_alone(kind, method):
    model = prompted(kind, method) if method else tiny(kind)
    prompts = [torch.randint(1, 30, (length,)) for length in (6, 1, 4)]
    more = {}
    if model.config.is_encoder_decoder:
        more["decoder_input_ids"] = torch.tensor([[model.config.decoder_start_token_id]])
    expected = torch.cat([model(input_ids=x[None], **more).logits[:, -1, [4, 9]] for x in prompts])
    choice = linlap.models.MultipleChoice(model, [4, 9])
    torch.testing.assert_close(choice(prompts[0][None]), expected[:1], atol=1e-4, rtol=0)
    for side in ("left", "right"):
        ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side=side)
        torch.testing.assert_close(choice(ids, ids > 0), expected, atol=1e-4, rtol=0)


def test_a_multiple_choice_posterior_is_exported_for_any_padding():
    model, batch = linlap.models.MultipleChoice(adapted(tiny("causal")), [4, 9]), padded(6)
    posterior, inputs = quick_fit(model, batch | {"labels": torch.arange(6) % 2}), unlabelled(batch)
    exported = torch.export.export(posterior.module(), (), inputs).module()
    left = {name: value.flip(1) for name, value in inputs.items()}
    expected = posterior.predict(left).probs
    torch.testing.assert_close(exported(**left)["probs"], expected, atol=1e-4, rtol=0)


def test_no_tensor_is_made_on_the_default_device():
    model, batch = prompted("llama", "prompt"), padded(3)
    bigram, ids = OwnLoss(True, lambda nll, logits: nll), batch["input_ids"]
    mean, likelihood = model(**unlabelled(batch)).logits.detach(), Tokens(virtual_tokens=VIRTUAL)
    whole = linlap.Prediction(mean, torch.randn(2, *mean.shape), likelihood)
    deferred = LazyPrediction(mean, likelihood, lambda rows: rows, whole.held_out)
    with torch.device("meta"):  # which holds no numbers
        assert labels_need_shift(bigram, ids, ids, bigram(ids).detach(), -100)
        assert linlap.models.MultipleChoice(bigram, [4, 9]).answers == [4, 9]
        assert deferred[1:] == [1, 2]
        chosen, labels = one_token_each(whole, batch["labels"], 0)
    assert chosen.mean.shape == (3, 30) and (labels[:, None] == ids).any(1).all()
