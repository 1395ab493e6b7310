"""Models as people get them from a hub, fine-tune them and load them again."""

import copy
import warnings

import peft
import pytest
import torch
import transformers
from torch import nn

import linlap

import trained

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def text():
    return {"input_ids": torch.randint(3, 30, (12, 5))}, torch.arange(12) % 3


@pytest.fixture
def adapted(tmp_path):
    """A LoRA classifier on a base without a head, and a function that loads it anew."""
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    transformers.BertModel(transformers.BertConfig(vocab_size=30, **SIZES)).save_pretrained(base)

    def fresh():
        return transformers.BertForSequenceClassification.from_pretrained(base, num_labels=3)

    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    model = peft.get_peft_model(fresh(), config).eval()
    model.save_pretrained(adapter)
    return model, lambda: peft.PeftModel.from_pretrained(fresh(), adapter).eval()


def test_a_posterior_and_a_state_serve_a_peft_model_that_was_loaded_anew(adapted, tmp_path):
    (model, again), data, state = adapted, text(), tmp_path / "state"
    posterior = trained.fit_fixed(model, data, state=state)
    expected = posterior.predict(data[0]).probs
    for _ in range(2):  # also once it has been loaded and saved
        posterior.save(tmp_path / "posterior")
        posterior = linlap.load(tmp_path / "posterior", again())
        torch.testing.assert_close(posterior.predict(data[0]).probs, expected)
    resumed = trained.fit_fixed(again(), data, state=state)
    torch.testing.assert_close(resumed.predict(data[0]).probs, expected)

    other = again()
    other.base_model.model.bert.embeddings.word_embeddings.weight.data[29] += 1
    with pytest.raises(ValueError, match="other weights"):
        linlap.load(tmp_path / "posterior", other)


@pytest.mark.parametrize("hidden", [False, True])
def test_a_fixed_layer_may_differ_only_if_it_has_no_effect(hidden, tmp_path):
    def run(net, x):
        with torch.no_grad():
            pooled = net.pooler(x)
        return net.head(x + 1e-2 * pooled if hidden else x)

    model = trained.Net(run, pooler=nn.Linear(4, 4), head=nn.Linear(4, 3))
    trained.fit_fixed(model, trained.blobs()[1], weights=["head"]).save(tmp_path / "posterior")
    model.pooler.bias.data += 1e-3
    if hidden:
        with pytest.raises(ValueError, match="other weights"):
            linlap.load(tmp_path / "posterior", model)
    else:
        assert linlap.load(tmp_path / "posterior", model).n_samples == 8


def test_a_merged_adapter_is_named_unless_the_user_chose_other_weights(adapted):
    model, data = adapted[0], text()
    model.merge_adapter()
    with pytest.warns(UserWarning, match=r"query' is merged.*unmerge_adapter"):
        trained.fit_fixed(model, data)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*merged")
        trained.fit_fixed(model, data, weights="last_layer")
        model.unmerge_adapter()
        assert any("lora_A" in name for name in trained.fit_fixed(model, data).prior_std)


def test_an_adapter_that_merges_when_the_copy_is_put_in_evaluation_mode():
    class Adapted(nn.Linear):
        merged = False

        def train(self, mode=True):
            if not (mode or self.merged):
                self.weight.data, self.merged = self.weight.data + self.change.data, True
            return super().train(mode)

        def forward(self, x):
            return super().forward(x) + (0 if self.merged else x @ self.change.T)

    layer = Adapted(4, 4).requires_grad_(False)
    layer.change = nn.Parameter(torch.randn(4, 4))
    for model in (
        nn.Sequential(layer, nn.Linear(4, 3)),
        nn.Sequential(layer, nn.Linear(4, 3)).eval(),
    ):
        with pytest.warns(UserWarning, match="'0' is merged"):
            trained.fit_fixed(model, trained.blobs()[1])


def vit(**options):
    config = transformers.ViTConfig(image_size=8, patch_size=4, **SIZES | options)
    return transformers.ViTForImageClassification(config).eval()


def mixtral():
    sizes = SIZES | {"num_key_value_heads": 1, "num_local_experts": 2, "vocab_size": 30}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))


@pytest.mark.parametrize("build", [vit, mixtral])
def test_weights_that_transformers_renames_or_splits_in_its_files(build, tmp_path):
    saved, model = build(), build()
    saved.save_pretrained(tmp_path)
    random_state = torch.get_rng_state()
    linlap.load_checkpoint(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("options", "fault"),
    [({"num_labels": 5}, "2 of another shape: classifier"), ({"num_hidden_layers": 2}, "missing")],
)
def test_a_file_of_transformers_that_does_not_fit_is_refused(options, fault, tmp_path):
    vit().save_pretrained(tmp_path)
    model, random_state = vit(**options), torch.get_rng_state()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=fault):
        linlap.load_checkpoint(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_folder_is_refused_with_the_names_of_its_files(tmp_path):
    trained.blobs_posterior().save(tmp_path / "mine.safetensors")
    model = trained.blobs()[0]
    with pytest.raises(OSError, match=r"is a folder.*posterior file.*mine\.safetensors"):
        linlap.load(tmp_path, model)
    with pytest.raises(OSError, match=r"is a folder.*checkpoint file.*mine\.safetensors"):
        linlap.load_checkpoint(model, tmp_path)
