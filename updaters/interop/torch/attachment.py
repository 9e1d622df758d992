"""What a checkpoint holds of a torch optimizer beside its run: the model's state and users' keys."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ConfigDict, Field
from torch.nn.parameter import is_lazy

from updaters.checkpoint.records import ByName, List, Record, validated
from updaters.errors import CheckpointError, listed
from updaters.interop.torch import generators
from updaters.interop.torch.adapter import Adapter
from updaters.interop.torch.arrays import local_of, memory_of, obstacle
from updaters.interop.torch.model_state import LEAVE_THEM_OUT, ModelState, revived, stored
from updaters.interop.torch.names import plain_name
from updaters.training.outline import is_own_config, outline_of
from updaters.training.run import Run


class _Attachment(Record):
    """What a checkpoint has under "torch"."""

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="ignore")

    buffers: ByName[np.ndarray] = Field(default_factory=dict)
    others: ByName[Any] = Field(default_factory=dict)
    is_whole: bool = False
    left_out: List[str] = Field(default_factory=list)
    config: str = "null"
    groups: List[ByName[Any]] = Field(default_factory=list)
    members: List[List[str]] | None = None
    notes: ByName[ByName[Any]] = Field(default_factory=dict)


class TorchAttachment:
    """Saves and restores what the run lacks: buffers, users' keys and random generators.

    It is the `ModelAttachment` of a torch optimizer.
    """

    key = "torch"
    advice = (
        "To carry its state into a changed model, build the model as it was saved and restore that. "
        "Then change the model, and call optimizer.rebuild(model)."
    )

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._model = adapter, adapter.model
        self._first_states = self.generators()

    def same_name(self, name: str) -> str:
        return plain_name(self._model.numbered.get(name, name))

    def capture(self, run: Run, frozen: bool) -> dict[str, Any]:
        adapter, groups = self._adapter, self._adapter.groups.dicts
        unreadable = [x for x in adapter.tensors.unusual if x.obstacle and not is_lazy(x.tensor)]
        if unreadable and frozen:
            raise CheckpointError(
                f"cannot save {listed(x.name for x in unreadable)}: the first {unreadable[0].obstacle}. "
                + LEAVE_THEM_OUT
            )
        notes = adapter.state.all_notes(adapter.tensors)
        return {
            **self._model_state().capture(frozen),
            "config": json.dumps(outline_of(run.layout).config),
            # The run has the hyperparameters, other than those of an empty group.
            "groups": [
                stored(
                    adapter.groups.own_values(x) if x["params"] else x,
                    f"param_groups[{i}]",
                    self._model.given,
                )
                for i, x in enumerate(groups)
            ],
            "members": adapter.members(),
            "notes": {name: stored(own, f"the state of {name!r}") for name, own in notes.items()},
        }

    def buffers(self) -> dict[str, Any]:
        return {name: memory_of(x, name) for name, x in ModelState(self._model).buffers.items()}

    def diverged(self) -> list[str]:
        """The names of the buffers and of other optimizers' parameters that hold a NaN.

        A skipped batch can still poison batch norm's statistics. An infinity does not count, since a mask
        may hold one.
        """
        model = self._model
        tensors = [(model.names[x], x) for x in model.outside if x.requires_grad]
        tensors += [] if model.module is None else model.module.named_buffers()
        plain = ((name, local_of(x)) for name, x in tensors if x.is_floating_point())
        return [name for name, x in plain if not obstacle(x) and x.isnan().any()]

    def generators(self) -> dict[str, bytes]:
        return generators.states(generators.devices_of(self._model.names))

    def has_drawn(self) -> bool:
        return self.generators() != self._first_states

    def set_generators(self, states: Mapping[str, bytes]) -> None:
        generators.set_states(generators.devices_of(self._model.names), states)

    def check(self, saved: Any) -> list[str]:
        return list(self._model_state().faults(dict(_checked(saved))))

    def restore(self, run: Run, saved: Any) -> None:
        adapter, attachment = self._adapter, _checked(saved)
        self._model_state().restore(dict(attachment))
        adapter.state.set_notes(adapter.tensors, revived(attachment.notes))
        same_config = is_own_config(run.layout, attachment.config)
        adapter.resume_groups(
            run, attachment.members, revived(attachment.groups) if same_config else []
        )

    def _model_state(self) -> ModelState:
        self._model.reshard()
        self._model.check_not_replaced(self._model.parameters)
        return ModelState(self._model)


def _checked(saved: Any) -> _Attachment:
    return validated(_Attachment, saved or {}, "the checkpoint's torch attachment")
