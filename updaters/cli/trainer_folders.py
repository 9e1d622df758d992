"""The output folder of Hugging Face's Trainer, which has a `checkpoint-N` folder for each save."""

import json
import re
from typing import Any

from pydantic import BaseModel

from updaters.checkpoint.container import MAX_MANIFEST
from updaters.checkpoint.places import locate
from updaters.errors import CheckpointError
from updaters.interop.model_files import read_start

_SAVE = re.compile(r"checkpoint-([0-9]+)")
_TIMINGS = ("_runtime", "_per_second", "_preparation_time")


class TrainerState(BaseModel):
    """What the command reads of a save's trainer_state.json."""

    global_step: int
    epoch: float | None = None
    best_metric: float | None = None
    best_model_checkpoint: str | None = None
    log_history: list[dict[str, Any]] = []

    def logged(self) -> dict[str, float]:
        """The numbers that were logged at the step of this save."""
        entries = (x for x in self.log_history if x.get("step") == self.global_step)
        return {
            name: x for entry in entries for name, x in entry.items() if type(x) in (int, float)
        }

    def metrics(self) -> dict[str, float]:
        return {
            name: x
            for name, x in self.logged().items()
            if (name == "loss" or name.startswith("eval_")) and not name.endswith(_TIMINGS)
        }


def saves_in(folder: str) -> list[str]:
    """Its `checkpoint-N` folders, oldest first. Any other path has none."""
    entries = (place := locate(folder)).entries() if locate(folder).kind() == "directory" else {}
    steps = {x: int(found[1]) for x in entries if entries[x] and (found := _SAVE.fullmatch(x))}
    return [str((place / name).shown) for name in sorted(steps, key=steps.__getitem__)]


def state_of(save: str) -> TrainerState:
    """The state of a save, given its folder or a file in that."""
    place, name = locate(save), "trainer_state.json"
    file = place / name if place.kind() == "directory" else place.sibling(name)
    if file.kind() != "file":
        raise CheckpointError(f"{save} holds weights alone, and no {name} says their iteration.")
    try:
        return TrainerState.model_validate(json.loads(read_start(file)))
    except (ValueError, RecursionError):
        raise CheckpointError(
            f"{file} is not a Trainer's state: expected JSON of at most {MAX_MANIFEST >> 20} MiB, "
            'with a "global_step".'
        ) from None


def best_save(folder: str) -> tuple[str, str] | None:
    """The save that Trainer found best, and the metric that it went by."""
    saves = {locate(x).name: x for x in saves_in(folder)}
    last = state_of([*saves.values()][-1])
    name = re.split(r"[/\\]", last.best_model_checkpoint or "")[-1]
    if (best := saves.get(name)) is None:
        return None
    metrics = state_of(best).metrics()  # the state has the best value, but not its name
    return best, next((x for x in metrics if metrics[x] == last.best_metric), "metric")
