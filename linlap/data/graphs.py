"""Which nodes of a graph a call may use, by the masks that torch_geometric's data sets carry."""

import torch
from torch import Tensor

from linlap.arrays import as_tensor
from linlap.data.batches import Pair
from linlap.data.fingerprints import labelled
from linlap.network.pytree import is_graph

TRAIN, VALIDATION, TEST = "train_mask", "val_mask", "test_mask"


def chosen_nodes(pair: Pair, name: str) -> Tensor | None:
    """Return the places of the labels that count under the mask of this name, or None for all.

    Where a held-out mask is absent or has no label, the nodes outside the training mask count.
    """
    graph, targets = pair[0], torch.atleast_1d(pair[1]).cpu()
    if not is_graph(graph) or (train := _mask(graph, TRAIN, targets)) is None:
        return None
    known = labelled(targets)
    masks = [train] if name == TRAIN else [_mask(graph, name, targets), ~train]
    for mask in masks:
        if mask is not None and (name == TRAIN or (mask & known).any()):
            return mask.nonzero()[:, 0] if (known & ~mask).any() else None
    return None


def _mask(graph: object, name: str, targets: Tensor) -> Tensor | None:
    if (mask := getattr(graph, name, None)) is None:
        return None
    mask = as_tensor(mask).cpu()
    if mask.numel() != len(targets) or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            f"The graph's {name} has shape {tuple(mask.shape)}, and is not a yes or no for each of "
            f"its {len(targets):,} labels. If it holds several splits, keep the one that the "
            f"network was trained on, as in graph.{name} = graph.{name}[:, 0]."
        )
    return mask.flatten().bool()
