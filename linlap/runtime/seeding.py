"""Random streams that never touch the user's global generator."""

import hashlib

import torch
from torch import Tensor


def generator(*key: int | str) -> torch.Generator:
    """Return a CPU generator that depends on `key` alone, so draws agree between devices."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=7).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


def normal(shape: tuple[int, ...], like: Tensor, *key: int | str) -> Tensor:
    """Return standard normal draws for `key`, with the dtype and device of `like`."""
    draws = torch.randn(shape, generator=generator(*key), dtype=torch.float32, device="cpu")
    return draws.to(like, non_blocking=like.is_cuda)


def uniform(shape: tuple[int, ...], *key: int | str) -> Tensor:
    """Return draws from [0, 1) for `key`, in float32 on the CPU."""
    return torch.rand(shape, generator=generator(*key), dtype=torch.float32, device="cpu")


def normal_by_point(count: int, points: int, like: Tensor, *key: int | str) -> Tensor:
    """Return (count, points) draws, in which a point keeps its own when more follow it."""
    draws = like.new_empty(count, points)
    for number, part in enumerate(draws.split(4096, dim=1)):
        part.copy_(normal((count, 4096), like, *key, number)[:, : part.shape[1]])
    return draws


def permutation(count: int, *key: int | str) -> list[int]:
    """Return 0 .. count - 1 in the random order for `key`."""
    return torch.randperm(count, generator=generator(*key), device="cpu").tolist()
