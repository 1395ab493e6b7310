"""How a language model's labels line up with its outputs."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from linlap.data.batches import generates, run_once
from linlap.network.pytree import Inputs, tensors

# The inputs that have a position for each of the logits': the decoder's, where there is one.
_SEQUENCES = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
# Enough that two neighbouring positions rank some pair of them differently, and few enough that
# all the pairs take less memory than a large vocabulary's logits.
_CANDIDATES = 32


def count_virtual_tokens(model: nn.Module, inputs: Inputs, logits: Tensor) -> int:
    """Return how many of the logits' first positions belong to a prompt that peft has learnt.

    Prompt tuning and p-tuning put them there. Prefix tuning and an encoder's prompt do not.
    """
    if isinstance(inputs, Mapping):
        inputs = [inputs[name] for name in _SEQUENCES if name in inputs] or inputs
    sequences = [x for x in tensors(inputs) if x.ndim > 1]
    if logits.ndim != 3 or not sequences:
        return 0
    extra = logits.shape[1] - sequences[0].shape[1]
    prompts = [
        getattr(getattr(layer, "active_peft_config", None), "num_virtual_tokens", None)
        for layer in model.modules()
        if "prompt_encoder" in dict(layer.named_children())
    ]
    return extra if extra in prompts else 0


def labels_need_shift(
    model: nn.Module,
    inputs: Inputs,
    labels: Tensor,
    logits: Tensor,
    ignore_index: int,
    virtual_tokens: int = 0,
) -> bool:
    """Return whether position t predicts label t + 1.

    Labels that are the next tokens already stay. Otherwise the model's own loss decides and, if
    it has none, whether the labels are a copy of the input that it predicts one step ahead.
    """
    labels = labels[:, virtual_tokens - logits.shape[1] :].to(logits.device).long()
    given = [inputs.get("input_ids", inputs)] if isinstance(inputs, Mapping) else [inputs]
    ids = [x for x in tensors(given) if x.shape == labels.shape and not x.is_floating_point()]
    if not ids or labels.shape[1] < 2:
        copied = False
    else:
        copied = _agree(labels, ids[0], ignore_index)
        if not copied and _agree(labels[:, :-1], ids[0][:, 1:], ignore_index):
            return False

    # Only the sign of the change counts, so neither a term that the model adds to its loss, such
    # as a router's or a z-loss, nor the loss's scale has a say.
    trials = _opposed_labels(logits)
    as_given, shifted = (_own_loss(model, inputs, x[:, virtual_tokens:]) for x in trials)
    if as_given is not None and shifted is not None and as_given != shifted:
        return shifted < as_given
    if not copied:
        return False
    tokens = ids[0].long().clamp(0, logits.shape[2] - 1)
    as_given, shifted = _losses(logits[:, virtual_tokens:], tokens)
    return shifted < as_given or any(map(_is_causal, model.modules()))


def _opposed_labels(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return two sets of labels. Unshifted, the first has the lower loss; shifted, the second.

    At each position they are the pair of tokens on whose order it and the position before it
    disagree most. Where there is no such pair, they are the same token.
    """
    here, tokens = logits.topk(min(_CANDIDATES, logits.shape[2]))
    before = torch.cat([here[:, :1], logits[:, :-1].gather(2, tokens[:, 1:])], dim=1)
    margins = torch.minimum(
        here[..., :, None] - here[..., None, :], before[..., None, :] - before[..., :, None]
    )
    pair, size = margins.flatten(2).argmax(2, keepdim=True), tokens.shape[2]
    return tokens.gather(2, pair // size)[..., 0], tokens.gather(2, pair % size)[..., 0]


def _own_loss(model: nn.Module, inputs: Inputs, labels: Tensor) -> float | None:
    labels = labels.contiguous()  # models take a flat view of them
    if isinstance(inputs, Mapping):
        result = run_once(model, **{**inputs, "labels": labels})
    else:
        result = run_once(model, *tensors(inputs), labels=labels)
    if isinstance(result, Mapping):
        loss = result.get("loss")
    else:
        loss = result[0] if isinstance(result, tuple) else getattr(result, "loss", None)
    if isinstance(loss, Tensor) and loss.numel() == 1 and loss.isfinite():
        return loss.item()
    return None


def _agree(labels: Tensor, tokens: Tensor, ignore_index: int) -> bool:
    counted = labels != ignore_index
    return bool(counted.any() and (labels == tokens)[counted].all())


def _losses(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    return (
        F.cross_entropy(logits.flatten(0, 1), labels.flatten()).item(),
        F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()).item(),
    )


def _is_causal(module: nn.Module) -> bool:
    """Tell Hugging Face's causal models inside a wrapper of the user's."""
    return generates(module) and not getattr(module.config, "is_encoder_decoder", False)
