"""The ranks of a torch.distributed group as a `Team`: how they meet, agree and fail together."""

import json
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgpack
import numpy as np
import torch
import torch.distributed as dist

from updaters import errors
from updaters.arrays import Array
from updaters.backends.torch import TORCH_CPU
from updaters.checkpoint.storage import Place, failing_as
from updaters.config.base import differences
from updaters.errors import ConfigError, LayoutError, UpdatersError, brief, bullets
from updaters.process import let_signals_in, uninterrupted
from updaters.state.layout import Layout
from updaters.state.memory import Memory
from updaters.state.parameter import Parameter, kind_of
from updaters.state.part import Part
from updaters.training.team import Team

T = TypeVar("T")

_CALL_SIZE = 8
_FILE_CHUNK = 2**26
_PATIENCE = 500  # roll calls, a hundredth of a second apart


def as_bytes(flat: Array) -> torch.Tensor:
    return TORCH_CPU.from_host(flat.view(np.uint8))


@contextmanager
def talking() -> Iterator[None]:
    """Report a collective's failure as lost contact with another rank."""
    try:
        yield
    except RuntimeError as error:
        raise UpdatersError(
            f"lost contact with another rank: {error}\nRestart all ranks from the last checkpoint."
        ) from error


class Ranks(Team):
    """The ranks of a torch.distributed group, with the collectives that all teams of several need."""

    def __init__(self, group: Any) -> None:
        if not dist.is_initialized():
            raise ConfigError(
                "a sharded optimizer needs a process group. Start the program with torchrun, and "
                'call torch.distributed.init_process_group("gloo") first.'
            )
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._kinds = [x.partition(":")[0] for x in dist.get_backend_config(group).split(",")]
        """The types of device that the group can send from."""

    def sum(self, values: Array) -> Array:
        total: Array = self.stack(values).sum(axis=0)
        return total

    def are_in_step(self) -> bool:
        return True

    def add_up(self, flat: torch.Tensor) -> torch.Tensor:
        rows = (given := self.sendable(flat)).new_empty(self.size * len(flat))
        with talking():
            dist.all_gather([*rows.chunk(self.size)], given, self.group)
        return rows.view(self.size, -1).sum(0).to(flat.device)

    def all_to_all(
        self, flat: torch.Tensor, sent: Sequence[int], received: Sequence[int]
    ) -> torch.Tensor:
        result = (given := self.sendable(flat)).new_empty(sum(received))
        with talking():
            dist.all_to_all_single(result, given, [*received], [*sent], self.group)
        return result.to(flat.device)

    def world_rank(self) -> int:
        return dist.get_rank()

    def send_file(self, sender: int, source: Place | None, target: Path | None) -> None:
        def read() -> None:
            if local is not None:
                chunk[:] = np.fromfile(local, np.uint8, chunk.size, offset=at)

        def write() -> None:
            with failing_as(f"write {target}"), open(target or os.devnull, "ab") as file:
                file.write(chunk.data)

        with ExitStack() as files:
            local = self.together(
                lambda: None if source is None else files.enter_context(source.as_local_file())
            )
            size = self.each(lambda: local and local.stat().st_size)[sender] or 0
            for at in range(0, size, _FILE_CHUNK):
                chunk = np.empty(min(_FILE_CHUNK, size - at), np.uint8)
                self.together(read)
                with self.receiving(as_bytes(chunk)) as carrier:
                    dist.broadcast(carrier, group=self.group, group_src=sender)
                self.together(write)

    def sendable(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, copied to the group's device if need be: NCCL takes nothing from the host."""
        return tensor if tensor.device.type in self._kinds else tensor.to(self._kinds[0])

    @contextmanager
    def receiving(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        """Give a collective a `sendable` tensor to write to, and copy the result back."""
        with talking():
            yield (carrier := self.sendable(tensor))
        if carrier is not tensor:
            tensor.copy_(carrier)

    def check_agreement(self, layout: Layout) -> None:
        model = {
            "tied": layout.tied,
            "parameters": {
                name: f"number {x.number}, shape {x.shape}, axes {x.order}, {x.dtype}, {x.role}"
                for name, x in layout.items()
            },
        }
        for what, error, own in (
            ("config", ConfigError, layout.config.to_dict()),
            ("layout", LayoutError, model),
        ):
            first, *others = map(json.loads, self.each(partial(json.dumps, own)))
            faults = [
                f"{path}: {brief(expected)} on rank 0, {brief(found)} on rank {rank}"
                for rank, other in enumerate(others, start=1)
                for path, expected, found in differences(first, other)
            ]
            if faults:
                raise error(f"every rank needs the same {what}, but they differ:{bullets(faults)}")

    def stack(self, values: Array) -> Array:
        """All-gather a small flat array, with one row for each rank."""
        rows = np.empty((self.size, values.size), values.dtype)
        with self.receiving(as_bytes(rows)) as carrier:
            dist.all_gather([*carrier], self.sendable(as_bytes(np.array(values))), self.group)
        return rows

    def merge(self, flat: Array) -> None:
        """All-reduce, in place, arrays that are zero wherever another rank's is not."""
        with self.receiving(as_bytes(flat)) as carrier:
            dist.all_reduce(carrier, group=self.group)

    def gather(self, parameter: Parameter, piece: range, values: Array) -> Array:
        whole = np.zeros(parameter.geometry.size, values.dtype)
        if self.writes(parameter.name):
            whole[piece.start : piece.stop] = values
        self.merge(whole)
        return whole

    def whole_part(self, memory: Memory, parameter: Parameter, key: str) -> Part:
        slot, piece, flat, _ = memory.parts[parameter.name][key]
        stored = np.zeros(slot.length, parameter.dtypes[kind_of(key)])
        whole = Part.whole(slot, slot.typed(stored))
        if self.writes_part(memory, parameter, key):
            whole.within(piece)[:] = flat
        self.merge(stored)
        return whole

    def roll_call(self, purpose: str, *numbers: float) -> Array:
        """Wait until all ranks have come for the same `purpose`, and return each one's `numbers`.

        Signals must be held. A rank whose signal handler saves comes for another purpose than one
        that is about to step. That one lets its own signals in, and so joins the save if it was
        signalled too.
        """
        call = np.zeros(_CALL_SIZE)
        call[0], call[2 : 2 + len(numbers)] = zlib.crc32(purpose.encode()), numbers
        while len(set((calls := self.stack(call))[:, 0])) > 1:
            if calls[:, 1].max() >= _PATIENCE:
                raise UpdatersError(
                    f"rank {self.rank} came to {purpose}, but another rank is making another call. "
                    "Make the same calls on every rank. A handler that saves needs the signal on "
                    "every rank; Checkpoints(stop_on=) does not."
                )
            call[1] += 1
            time.sleep(0.01)
            let_signals_in()
        return calls[:, 2 : 2 + len(numbers)]

    def meet(self, purpose: str) -> None:
        self.roll_call(purpose)

    def each(self, action: Callable[[], T], like: object = None) -> list[T]:
        purpose = getattr(like or action, "__qualname__", "an exchange").replace(".<locals>", "")
        failure = None
        try:
            message = msgpack.packb([None, action()])
        except Exception as error:  # whatever it is, the others must not wait for this rank
            failure = error
            message = msgpack.packb(
                [type(error).__name__, str(error).encode(errors="replace").decode()]
            )
        with uninterrupted():
            lengths = self.roll_call(purpose, len(message))[:, 0].astype(int)
            rows = self.stack(np.frombuffer(message.ljust(lengths.max()), np.uint8))
        outcomes = [msgpack.unpackb(row[:n].data) for row, n in zip(rows, lengths, strict=True)]
        for rank, (kind, text) in enumerate(outcomes):
            # All raise the first failure's kind, so that all take the same path from here.
            if kind is not None and rank == self.rank and failure is not None:
                raise failure
            if kind is not None:
                raise getattr(errors, kind, UpdatersError)(f"on rank {rank}: {text}")
        return [result for _, result in outcomes]

    def together(self, action: Callable[[], T]) -> T:
        results: list[T] = []
        self.each(lambda: results.append(action()), action)
        return results[0]

    def first(self, action: Callable[[], T]) -> T:
        return self.each(lambda: None if self.rank else action(), action)[0]  # type: ignore[return-value]
