"""All of a run but its large arrays, as one string that rides in a state dict's `param_groups`.

That is the only form which torch.distributed.checkpoint loads whole into a fresh optimizer's dict.
"""

import base64
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from updaters.checkpoint import container, upgrade
from updaters.checkpoint.contents import Contents
from updaters.checkpoint.records import VERSIONS, dtype_name, named_dtype
from updaters.checkpoint.source import Source
from updaters.errors import CheckpointError
from updaters.state.parameter import KINDS, kind_of
from updaters.training.run import Run
from updaters.training.write_manifest import contents_of

NAME = "the state_dict"


class Record(NamedTuple):
    """The run as a checkpoint without arrays, and what ties it to the state dict."""

    source: Source
    names: list[str]
    """Each parameter's name, by its number in the state dict."""
    shown: list[dict[str, Any]]
    """Each param group's hyperparameters, as the run had them."""
    share: list[int]
    """The rank and the number of ranks, if the state is one rank's share."""
    in_eval: bool


def packed(run: Run, **details: Any) -> str:
    """The run as a string. `details` are the fields of a `Record` other than `source`."""
    record, buffers, _ = contents_of(run, run.extra, run.attachments, {}, with_arrays=False)
    arrays = {
        name: [dtype_name(flat.dtype), b"" if kind_of(name) in KINDS else flat.tobytes()]
        for name, flat in buffers.items()
    }
    content = {"version": VERSIONS[-1], "run": record, "buffers": arrays, **details}
    return base64.b64encode(zlib.compress(container.pack(content), 1)).decode()


def unpacked(text: str) -> Record:
    with _reading():
        data = zlib.decompressobj().decompress(base64.b64decode(text), container.MAX_MANIFEST)
        content = container.unpack(data, NAME)
        _check_version(content["version"])
        buffers = {
            name: np.frombuffer(values, named_dtype(dtype))
            for name, (dtype, values) in content["buffers"].items()
        }
        extents: dict[str, list[list[int]]] = {x: [] for x in buffers if kind_of(x) in KINDS}
        source = Source.of(Contents(content["run"], buffers, extents), NAME)
        return Record(source, *(content[field] for field in Record._fields[1:]))


def first_form(saved: Mapping[str, Any]) -> Source:
    """The run in a state dict that the first release wrote."""
    with _reading():
        _check_version(saved["version"])
        return Source.of(upgrade.first_state_dict(saved, NAME), NAME)


def _check_version(version: object) -> None:
    if version not in VERSIONS:
        raise CheckpointError(f"{NAME} has format version {version}. Upgrade updaters.")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, zlib.error) as error:
        raise CheckpointError(f"{NAME} is incomplete or was altered: {error!r}.") from None
