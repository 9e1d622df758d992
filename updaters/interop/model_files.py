"""Finds the safetensors files of one model: by a file, by a sharded model's index, or by its folder."""

import json
from contextlib import closing
from typing import NamedTuple

import numpy as np

from updaters.checkpoint.container import MAX_MANIFEST
from updaters.checkpoint.storage import Place, kind_in
from updaters.errors import CheckpointError, brief, listed
from updaters.file_kinds import Kind

_INDEX, _WEIGHTS = ".index.json", ".safetensors"


class ModelFiles(NamedTuple):
    """The safetensors files that hold one model."""

    files: list[Place]
    names: list[str] | None = None
    """The tensors that an index promises."""


def is_model(place: Place) -> bool:
    """Whether a place is an index, or a folder that has a model's weights and no checkpoints."""
    if place.kind() != "directory":
        return place.name.lower().endswith(_INDEX)
    names = [x.lower() for x, is_directory in place.entries().items() if not is_directory]
    has_weights = any(x.endswith((_INDEX, _WEIGHTS, "model.bin")) for x in names)
    return has_weights and not any(x.endswith(".ckpt") for x in names)


def files_of(place: Place) -> ModelFiles:
    place = _main_file(place) if place.kind() == "directory" else place
    found = _indexed(place) if place.name.lower().endswith(_INDEX) else ModelFiles([place])
    for file in found.files:
        with closing(file.open()) as reader:
            if (kind := kind_in(reader)) not in (Kind.SAFETENSORS, None):
                raise CheckpointError(f"{file} is not a safetensors file: it looks like {kind}.")
    return found


def _main_file(folder: Place) -> Place:
    entries = sorted(folder.entries())
    indexes = [x for x in entries if x.lower().endswith(_WEIGHTS + _INDEX)]
    singles = [x for x in entries if x.lower().endswith(_WEIGHTS)]
    # Beside model.safetensors, an index is left over from an earlier save, and transformers ignores it.
    names = [x for x in singles if x == "model.safetensors"] or indexes or singles
    if len(names) == 1:
        return folder / names[0]
    if names:
        raise CheckpointError(
            f"the folder {folder} has several models, or shards without an index: {listed(names)}. "
            "Name the file or the index to read."
        )
    raise CheckpointError(
        f"the folder {folder} has no safetensors file. If its weights are in pytorch_model.bin, "
        "which is a pickle, load the model and write it again with save_pretrained."
    )


def read_start(file: Place) -> bytes:
    """Its bytes, up to the size that a model's JSON may have."""
    with closing(file.open()) as reader:
        reader.read_into(text := np.empty(min(reader.size, MAX_MANIFEST), np.uint8), 0)
    return text.tobytes()


def _indexed(index: Place) -> ModelFiles:
    try:
        where = json.loads(read_start(index))["weight_map"]
        shards = sorted({*where.values()})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(
            f"{index} is not the index of a sharded model: expected JSON of at most {MAX_MANIFEST >> 20} "
            'MiB, with a "weight_map" from tensors to files.'
        ) from None
    for name in shards:
        if not isinstance(name, str) or {*name} & {*"/\\:"} or index.sibling(name).kind() != "file":
            raise CheckpointError(
                f"{index} lists the shard {brief(name)}, which is not in its folder."
            )
    return ModelFiles([*map(index.sibling, shards)], [*where])
