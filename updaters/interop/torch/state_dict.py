"""A run as tensors and plain values alone, which `torch.load(weights_only=True)` accepts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from updaters.checkpoint import container
from updaters.checkpoint.records import VERSIONS, dtype_name, named_dtype, version_for
from updaters.checkpoint.snapshot import Snapshot
from updaters.checkpoint.source import Source
from updaters.errors import CheckpointError
from updaters.training import saving
from updaters.training.run import Run


def packed(run: Run) -> dict[str, Any]:
    """Everything but the parameters, which are the model's. Like torch's, it shares live memory."""
    run.check_training("take the state_dict")
    record, buffers, extents = saving.local_snapshot(run, run.extra, run.attachments)
    buffers["params"] = buffers["params"][:0].copy()
    manifest = {
        "run": record,
        "extents": {**extents, "params": []},
        "dtypes": {name: dtype_name(flat.dtype) for name, flat in buffers.items()},
    }
    return {
        "version": version_for(record),
        "manifest": torch.frombuffer(bytearray(container.pack(manifest)), dtype=torch.uint8),
        "buffers": {
            name: torch.from_numpy(np.require(flat.view(np.uint8), requirements="W"))
            for name, flat in buffers.items()
        },
    }


def source_of(state_dict: Mapping[str, Any]) -> Source:
    name = "the state_dict"
    if "updaters" not in state_dict:
        raise CheckpointError(
            f"{name} is not from an updaters optimizer. Load it into the torch optimizer that "
            "wrote it, and pass that to from_torch."
        )
    try:
        saved = state_dict["updaters"]
        if saved["version"] not in VERSIONS:
            raise CheckpointError(
                f"{name} has format version {saved['version']}. Upgrade updaters."
            )
        manifest = container.unpack(saved["manifest"].numpy().tobytes(), name)
        buffers = {
            buffer: np.frombuffer(saved["buffers"][buffer].numpy(), named_dtype(dtype))
            for buffer, dtype in manifest["dtypes"].items()
        }
        return Source.of(Snapshot(manifest["run"], buffers, manifest["extents"]), name)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{name} is incomplete or was altered: {error!r}.") from None
