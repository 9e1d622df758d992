"""Finds the checkpoint in a store's directory that a run goes on from."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from updaters.checkpoint.directory import Directory, Position
from updaters.checkpoint.local import LocalPlace
from updaters.checkpoint.storage import Place
from updaters.errors import CheckpointError, DamagedCheckpointError, bullets, listed, warn
from updaters.training.restore import restore_file
from updaters.training.run import Run, Winner
from updaters.training.team import ALONE, Team

T = TypeVar("T")


def restore_latest(directory: Directory, run: Run, config: Winner) -> bool:
    replicas = run.team.starting_replicas() if run.is_starting else None
    if replicas is not None and not run.team.all_resume():
        if names := directory.names():
            raise CheckpointError(
                f"{directory.place} holds {names[-1]}, but another rank has begun to train without "
                "it, so the replicas would part. Call restore_latest on every rank."
            )
        replicas = None
    if replicas is None:
        return _restore(directory, run, config, str(directory.place)) is not None
    found = replicas.together(lambda: _restore(directory, run, config, None))
    return _catch_up(directory, run, config, found, replicas)


def _restore(directory: Directory, run: Run, config: Winner, topic: str | None) -> str | None:
    """Restore the newest sound checkpoint, and return its name. `topic` is as in `restore_file`."""
    names = run.team.first(directory.names)

    def restore(name: str) -> str:
        restore_file(run, directory.place / name, config, topic)
        directory.note(run.writer, names[-1])
        return name

    if names:
        return _newest_sound(directory, names, run.team, restore)
    if run.lineage.source is None:
        _check_none_is_passed_over(directory, run)
    if topic is not None and run.is_starting:
        run.team.check_same_start(run.lineage, topic, run.progress.iteration.item())
    return None


def open_latest(place: Place, load: Callable[[Place], T]) -> T:
    directory = Directory(place)
    if not (names := directory.names()):
        raise CheckpointError(f"{place} is a directory, and no store has saved there. Name a file.")
    return _newest_sound(directory, names, ALONE, lambda name: load(place / name))


def _newest_sound(
    directory: Directory, names: list[str], team: Team, take: Callable[[str], T]
) -> T:
    """Call `take` on the newest checkpoint that is undamaged, and has not diverged unless all have."""
    damage: list[str] = []
    diverged: list[str] = []

    def candidates() -> Iterator[str]:
        for name in names[::-1]:
            if team.first(partial(directory.is_finite, name)):
                yield name
            else:
                diverged.append(name)
        while diverged:
            yield diverged.pop(0)

    for name in candidates():
        try:
            result = take(name)
        except DamagedCheckpointError as error:
            damage.append(str(error))
            directory.set_aside.add(name)
            continue
        if damage:
            warn(f"resumed from {name}, past newer damaged checkpoints:{bullets(damage)}")
        if newer := [other for other in diverged if Position.of(other) > Position.of(name)]:
            warn(f"resumed from {name}, past newer ones with non-finite weights: {listed(newer)}.")
        return result
    raise DamagedCheckpointError(
        f"every checkpoint in {directory.place} is damaged:{bullets(damage)}"
    )


def _check_none_is_passed_over(directory: Directory, run: Run) -> None:
    if others := run.team.first(directory.unnumbered):
        raise CheckpointError(
            f"{directory.place} holds {listed(others)}, which no store named, so it is not clear "
            f"where to resume. Call optimizer.restore({str(directory.place / others[-1])!r}) first. "
            "To start from nothing, use another directory, or pass overwrite=True."
        )


def _catch_up(
    directory: Directory, run: Run, config: Winner, found: str | None, replicas: Team
) -> bool:
    """Send the newest replica's checkpoint to those behind it. Returns whether any had one.

    On separate disks, a kill can leave some ranks a save behind.
    """
    own = [
        found is not None,
        run.progress.iteration.item(),
        run.progress.epoch,
        run.progress.accumulation.calls,
    ]
    everyone = replicas.each(lambda: own)
    furthest = max(everyone)
    if furthest != min(everyone):
        sender = everyone.index(furthest)
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder) / f"the checkpoint of rank {sender}"
            file = directory.place / found if found and replicas.rank == sender else None
            replicas.send_file(sender, file, copy if own != furthest else None)

            def restore() -> None:
                if own != furthest:
                    restore_file(run, LocalPlace(copy), config, None)
                    directory.note(run.writer, None)

            replicas.together(restore)
    return bool(furthest[0])
