"""Files that are written whole or not at all, checked for damage, and read without unpickling."""

import errno
import hashlib
import json
import os
import platform
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

_CHECKSUM = "linlap sha256"
_DESCRIPTION = ("format", "version", "record")  # all the metadata of files that have no checksum
_LISTED = 5  # files that a message names
_ABANDONED = 24 * 3600  # seconds, after which another machine's scratch folder is in use no more
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_writable(path: str | Path) -> Path:
    """Return `path`, or refuse it now rather than after the work that it is meant to hold."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file inside it.")
    try:
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise _no_room(path, error) from error
        raise type(error)(
            f"Cannot write {path}: {error.strerror}. Create its folder or choose another path."
        ) from error
    return path


def check_readable(path: str | Path, kind: str, wanted: str, patterns: Sequence[str]) -> Path:
    """Return the `path` of a file. A folder is refused, with its files that fit the patterns."""
    path = Path(path).expanduser()
    if path.is_dir():
        names = [file.name for pattern in patterns for file in sorted(path.glob(pattern))]
        held = f" The folder holds {', '.join(names[:_LISTED])}." if names else ""
        raise FileNotFoundError(
            f"{path} is a folder. Give the path of the {kind} file itself, {wanted}.{held}"
        )
    if not path.is_file():
        raise FileNotFoundError(f"There is no {kind} file at {path}. Check the path.")
    return path


def _no_room(path: Path, cause: OSError) -> OSError:
    kept = " The earlier file there is unchanged." if path.exists() else ""
    error = OSError(
        f"Cannot write {path}: the disk is full or a quota is reached ({cause.strerror}).{kept} "
        "Free some space, or save to another disk."
    )
    error.errno = cause.errno
    return error


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block ends without an error."""
    path = check_writable(path).resolve()
    try:
        with scratch_folder(path.parent) as folder:
            scratch = folder / path.name
            scratch.touch()
            # safetensors would leave a file that only its owner can read.
            permissions = (path if path.exists() else scratch).stat().st_mode
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.chmod(permissions)
            scratch.replace(path)
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise _no_room(path, error) from error
        raise


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a hidden folder that is removed afterwards. First remove those that a kill has left."""
    host = f"{zlib.crc32(platform.node().encode()):08x}"
    for folder in parent.glob(".linlap-*-*-*"):
        with suppress(OSError, ValueError):  # another process removes it, or it is not ours
            _, owner, process, _ = folder.name.split("-")
            is_dead = not psutil.pid_exists(int(process)) and owner == host
            if is_dead or time.time() - folder.stat().st_mtime > _ABANDONED:
                shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(prefix=f".linlap-{host}-{os.getpid()}-", dir=parent) as name:
        yield Path(name)


def write(
    path: str | Path, kind: str, version: int, tensors: Mapping[str, Tensor], record: Any
) -> None:
    """Write tensors and a JSON record as one safetensors file."""
    metadata = {"format": f"linlap {kind}", "version": str(version), "record": json.dumps(record)}
    copies = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
    metadata[_CHECKSUM] = _checksum(metadata, copies)
    with replacing(path) as scratch:
        try:
            save_file(copies, scratch, metadata)
        except SafetensorError as error:
            # safetensors gives the system's error number only as text.
            if not (code := re.search(r"(?:os error|code:) (\d+)", str(error))):
                raise OSError(f"Cannot write {path}: {error}") from error
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error


def read(path: str | Path, kind: str, version: int) -> tuple[dict[str, Tensor], Any, int]:
    """Return the tensors, the record and the format's version, which may be below `version`."""
    path = check_readable(path, kind, "the one that linlap saved", ("*.safetensors",))
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            found = metadata.get("format", "")
            ours = found.startswith("linlap ") or _CHECKSUM in metadata
            names = file.keys() if ours else []
            tensors = {name: file.get_tensor(name).clone() for name in names}
        if ours:
            if metadata.keys() != set(_DESCRIPTION) and (
                metadata.get(_CHECKSUM) != _checksum(metadata, tensors)
            ):
                raise ValueError("its checksum does not match")
            record, own_version = json.loads(metadata["record"]), int(metadata["version"])
    except (SafetensorError, ValueError) as error:
        raise ValueError(
            f"{path} is cut short, damaged or not a linlap {kind} file ({error}). "
            "Copy it again or repeat the fit."
        ) from error
    if not ours:
        raise ValueError(
            f"{path} is not a linlap {kind} file. It may be the network's checkpoint: "
            f"give the path of the saved {kind} instead."
        )
    if found != f"linlap {kind}":
        raise ValueError(f"{path} is a {found} file, and not a linlap {kind} file.")
    if own_version > version:
        raise ValueError(
            f"{path} has format version {own_version}, and this linlap reads up to version "
            f"{version}. Upgrade linlap."
        )
    return tensors, record, own_version


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    """Hash all that a file says. Every format version must keep to this recipe."""
    names = sorted(tensors)
    contents = [
        [metadata.get(key) for key in _DESCRIPTION],
        [[name, str(tensors[name].dtype), list(tensors[name].shape)] for name in names],
        digest(tensors[name] for name in names),
    ]
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()


def digest(tensors: Iterable[Tensor]) -> str:
    """Return a hash of the tensors' bytes, by which a file knows the data that it belongs to."""
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()


def pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Move the tensors of a nested value into `tensors`, and return the JSON that is left."""
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value
        return {"@tensor": name}
    value = vars(value) if is_dataclass(value) else value
    if isinstance(value, dict):
        return {key: pack(item, tensors) for key, item in value.items()}
    return [pack(item, tensors) for item in value] if isinstance(value, list | tuple) else value


def unpack(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, dict):
        if "@tensor" in value:
            return tensors[value["@tensor"]]
        return {key: unpack(item, tensors) for key, item in value.items()}
    return [unpack(item, tensors) for item in value] if isinstance(value, list) else value
