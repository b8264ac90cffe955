"""A checkpoint's file: safetensors, with the training state as JSON and a checksum as metadata."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from align.utils.files import write_atomically


class CorruptCheckpointError(Exception):
    pass


def write_checkpoint(path: Path, tensors: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    state_json = json.dumps(state, default=lambda array: array.tolist())
    cpu_tensors = {key: tensor.cpu() for key, tensor in tensors.items()}
    metadata = {"state": state_json, "crc32": _compute_checksum(state_json, cpu_tensors)}
    with write_atomically(path) as temporary_path:
        save_file(cpu_tensors, temporary_path, metadata)


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the state."""
    with _open_checkpoint(path) as (file, metadata):
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        state = json.loads(metadata["state"])
    checksum = _compute_checksum(metadata["state"], tensors)
    if metadata.get("crc32", checksum) != checksum:  # format 1 does not require a checksum
        raise CorruptCheckpointError("CRC-32 mismatch")
    return tensors, state


def read_checkpoint_state(path: Path) -> dict[str, Any]:
    """Return the state, without reading the tensors or verifying the checksum."""
    with _open_checkpoint(path) as (_, metadata):
        return json.loads(metadata["state"])


@contextmanager
def _open_checkpoint(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    try:
        with safe_open(path, "pt") as file:
            yield file, file.metadata() or {}
    except (SafetensorError, KeyError, ValueError) as error:
        raise CorruptCheckpointError(error) from error
    except RuntimeError:
        path.stat()  # torch reopens the path, and has no specific error for a file pruned since
        raise


def _compute_checksum(state_json: str, tensors: Mapping[str, Tensor]) -> str:
    checksum = zlib.crc32(state_json.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].numpy().data, zlib.crc32(key.encode(), checksum))
    return str(checksum)
