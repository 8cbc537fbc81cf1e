"""Fingerprints a model's weights by the first row of each tensor, which any training changes."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from trl_agents._utils.files import hub_options
from trl_agents._utils.hashing import checksum

# Each tensor's shape and first row.
Samples = list[tuple[tuple[int, ...], Tensor]]


def samples_in_memory(weights: Iterable[Tensor]) -> Samples:
    return [(tuple(one.shape), _first_row(one, one.ndim).detach().cpu()) for one in weights if not one.is_meta]


def samples_in_files(name: str, options: Mapping[str, Any]) -> Samples:
    """Return the samples of a model in a folder or in the Hub cache, or an empty list if it is in neither."""
    try:
        config = cached_file(name, "config.json", **hub_options(options) | {"local_files_only": True})
    except (OSError, ValueError):
        return []
    samples = []
    for path in sorted(Path(config).parent.glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                shape = tuple(file.get_slice(key).get_shape())
                stored = file.get_slice(key) if len(shape) > 1 else file.get_tensor(key)
                samples.append((shape, _first_row(stored, len(shape)).clone()))
    return samples


def were_loaded_from(in_memory: Samples, in_files: Samples) -> bool:
    """Return whether the weights in memory match those in the files.

    Tensors are paired by shape, since loading can rename them. A tensor that was fused on loading is skipped.
    """
    rows_by_shape: dict[tuple[int, ...], list[Tensor]] = {}
    for shape, row in in_files:
        rows_by_shape.setdefault(shape, []).append(row)
    paired = [(row, rows_by_shape[shape]) for shape, row in in_memory if shape in rows_by_shape]
    return bool(paired) and all(any(torch.equal(row, one.to(row.dtype)) for one in stored) for row, stored in paired)


def checksum_of(samples: Samples) -> str:
    """Return a checksum that is the same in float32 and bf16, in any order, and if tied weights are repeated."""
    return checksum(sorted({row.bfloat16().float().numpy().tobytes() for _, row in samples}))


def _first_row(tensor: Any, dimensions: int) -> Tensor:
    return tensor[:1] if dimensions > 1 else tensor
