"""One of the user's batches: which part is the inputs, which the targets, and its bytes."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from linlap import arrays
from linlap.arrays import Layout, as_tensor, as_tensors
from linlap.network import pytree
from linlap.network.pytree import Inputs
from linlap.network.replicas import Replicas

Pair = tuple[Inputs, Tensor]
TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def collate(examples: list[Any], labelled: bool = True) -> Any:
    """Join examples as torch does, but for lists of numbers, which it would turn inside out."""

    def is_vector(row: Any) -> bool:
        return not labelled and all(isinstance(item, int | float) for item in row)

    rows = (tuple(row) if type(row) is list and not is_vector(row) else row for row in examples)
    return default_collate([as_tensors(row, strict=False) for row in rows])


def collating(loader: DataLoader, labelled: bool = True) -> Any:
    own = loader.collate_fn is not default_collate
    return loader.collate_fn if own else partial(collate, labelled=labelled)


def split_batch(batch: Any, model: nn.Module, layout: Layout | None = None) -> Pair:
    """Return a batch's inputs and targets, and drop anything after them.

    Frames give the columns that `layout` names.
    """
    if pytree.is_graph(batch) and getattr(batch, "y", None) is not None:
        return pytree.map_tensors(lambda tensor: tensor, batch), as_tensor(batch.y)
    (inputs, targets), layout = _parts(batch, model), layout or Layout()
    inputs = pytree.map_tensors(lambda tensor: tensor, as_tensors(inputs, layout.inputs))
    return _with_decoder_inputs(inputs, as_tensor(targets, layout.targets), model)


def layout_of(batch: Any, model: nn.Module) -> Layout:
    if not arrays.columns_of(batch):
        return Layout()
    return Layout(*map(arrays.columns_of, _parts(batch, model)))


def _parts(batch: Any, model: nn.Module) -> tuple[Any, Any]:
    if isinstance(batch, Mapping) and (keys := [key for key in TARGET_KEYS if key in batch]):
        # A model may take "target" or "y" as an input. It takes "labels" only to give its loss.
        accepted = inspect.signature(model.forward).parameters
        key = next((key for key in keys if key == "labels" or key not in accepted), keys[0])
        named = {name: item for name, item in batch.items() if name != key}
        # Beside tensors, a list that the model does not name is a note, such as the examples' ids.
        wanted = accepted if pytree.tensors(named) else named
        return {
            name: item
            for name, item in named.items()
            if pytree.tensors(item) or arrays.is_frame(item) or (name in wanted and _is_array(item))
        }, batch[key]
    if isinstance(batch, tuple | list) and len(batch) >= 2:
        used = _n_inputs(batch, model)
        return batch[0] if used == 1 else tuple(batch[:used]), batch[used]
    raise ValueError(
        f"Found no targets in a batch of type {type(batch).__name__}. A batch is (inputs, targets, "
        f"...), or a dict with one of the keys {TARGET_KEYS}."
    )


def _is_array(item: Any) -> bool:
    is_list = isinstance(item, list) and arrays.holds_numbers(item)
    return is_list or isinstance(item, Tensor | np.ndarray) or arrays.is_table(item)


def _n_inputs(batch: Any, model: nn.Module) -> int:
    required = sum(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in inspect.signature(model.forward).parameters.values()
    )
    return required if 1 < required < len(batch) and _is_array(batch[0]) else 1


def _with_decoder_inputs(inputs: Inputs, targets: Tensor, model: nn.Module) -> Pair:
    """Give an encoder-decoder the inputs that it would make from its labels."""
    config: Any = getattr(model, "config", None)
    first = getattr(model, "main_input_name", "input_ids")
    named = {first: inputs} if isinstance(inputs, Tensor) else inputs
    if (
        not (getattr(config, "is_encoder_decoder", False) and generates(model))
        or not isinstance(named, Mapping)
        or "decoder_input_ids" in named
        or targets.ndim != 2
    ):
        return inputs, targets
    labels = targets.long()
    if own := getattr(model, "prepare_decoder_input_ids_from_labels", None):
        return {**named, "decoder_input_ids": own(labels)}, targets
    moved = F.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
    return {**named, "decoder_input_ids": moved.where(moved >= 0, config.pad_token_id)}, targets


def generates(model: nn.Module) -> bool:
    """Tell Hugging Face's models that write text from those that classify it."""
    return getattr(model, "can_generate", lambda: False)()


def run_once(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Return the model's result on copies of raw inputs, or None if it cannot take them."""
    like = next(x for x in model.parameters() if x.is_floating_point() or x.is_complex()).real

    def convert(tensor: Tensor) -> Tensor:
        dtype = like.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(like.device, dtype, copy=True)

    try:
        with torch.no_grad(), Replicas(model).borrow({}, {}) as replica:
            return replica(
                *pytree.map_tensors(convert, args), **pytree.map_tensors(convert, kwargs)
            )
    except Exception:  # the user's code, given what it may never have been meant for
        return None


def check_unambiguous(batch: Any, model: nn.Module) -> None:
    """Refuse (x, a, b) if the model can take `a` as an optional input: `b` may be the target."""
    if not isinstance(batch, tuple | list) or len(batch) < 3:
        return
    used = _n_inputs(batch, model)
    batch = pytree.map_tensors(lambda tensor: tensor, as_tensors(batch, strict=False))
    if not isinstance(batch[0], Tensor) or not pytree.tensors(list(batch[used + 1 :])):
        return
    if len(pytree.lengths(batch)) == 1 and -1 not in pytree.lengths(batch):
        batch = pytree.take(batch, slice(4))
    inputs, doubtful = batch[:used], batch[used]
    # A wrapper, such as peft's, may take only *args.
    inner = getattr(model, "get_base_model", lambda: model)()
    for item in list(inspect.signature(inner.forward).parameters.values())[used:]:
        if item.kind is item.VAR_POSITIONAL:
            result = run_once(model, *inputs, doubtful)
        elif item.name in TARGET_KEYS or not _may_be_tensor(item):
            continue
        else:
            result = run_once(model, *inputs, **{item.name: doubtful})
        if result is not None:
            raise ValueError(
                f"A batch has {len(batch)} items, and item {used} (counting from 0) could be "
                f"the targets or the model's optional input {item.name!r}. Say which: give "
                "(inputs, targets) with the inputs in a tuple, or a dict with the inputs under "
                "their names and the targets under 'labels'."
            )


def _may_be_tensor(parameter: inspect.Parameter) -> bool:
    default = parameter.default
    if "bool" in str(parameter.annotation) or isinstance(default, bool):
        return False
    return default is None or isinstance(default, int | float | Tensor)


def pack(pair: Pair) -> bytes:
    """Return a batch's tensors as bytes, without the structure around them."""
    parts = {}
    for number, tensor in enumerate(pytree.tensors(pair)):
        tensor = tensor.detach().cpu()
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse_coo().coalesce()
            parts[f"{number} indices"] = sparse.indices()
            parts[f"{number} shape"] = torch.tensor(sparse.shape, device="cpu")
            tensor = sparse.values()
        parts[str(number)] = tensor
    return save({name: part.contiguous().clone() for name, part in parts.items()})


def unpack(data: bytes, structure: Pair) -> Pair:
    """The inverse of `pack`, given the batch's `skeleton` or any batch like it."""
    parts, leaves = load(data), []
    for number, like in enumerate(pytree.tensors(structure)):
        tensor = parts[str(number)]
        if like.layout != torch.strided:
            indices, shape = parts[f"{number} indices"], parts[f"{number} shape"].tolist()
            tensor = torch.sparse_coo_tensor(indices, tensor, shape, check_invariants=False)
            tensor = tensor.coalesce().to_sparse(layout=like.layout)
        leaves.append(tensor)
    return pytree.with_tensors(structure, leaves)


def skeleton(pair: Pair) -> Pair:
    """Return the structure of a batch without its numbers."""
    empty = torch.empty(0, 0, device="cpu")
    return pytree.map_tensors(
        lambda x: empty if x.layout == torch.strided else empty.to_sparse(layout=x.layout), pair
    )
