"""What a checkpoint holds of a torch optimizer beside its run: the model's state and users' keys."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from pydantic import ConfigDict, Field
from torch.nn.parameter import is_lazy

from updaters.checkpoint import upgrade
from updaters.checkpoint.records import ByName, List, Record, validated
from updaters.errors import CheckpointError, listed
from updaters.interop.torch import generators, regrouping
from updaters.interop.torch.binding import Binding
from updaters.interop.torch.model_state import LEAVE_THEM_OUT, ModelState, revived, stored
from updaters.interop.torch.names import plain_name
from updaters.interop.torch.tensors import local_of, obstacle
from updaters.interop.torch.twins import other_values
from updaters.training.run import run_of

NAME = "torch"


class _Attachment(Record):
    model_config = ConfigDict(arbitrary_types_allowed=True, extra="ignore")

    buffers: ByName[np.ndarray] = Field(default_factory=dict)
    others: ByName[Any] = Field(default_factory=dict)
    is_whole: bool = False
    left_out: List[str] = Field(default_factory=list)
    config: str = "null"
    groups: List[ByName[Any]] = Field(default_factory=list)
    members: List[List[str]] | None = None
    notes: ByName[ByName[Any]] = Field(default_factory=dict)


class TorchCompanion:
    advice = (
        "To carry its state into a changed model, build the model as it was saved and restore that. "
        "Then change the model, and call optimizer.rebuild(model)."
    )

    def __init__(self, binding: Binding) -> None:
        self.binding, self._model = binding, binding.model
        self.gather, self.weights_changed = binding.gather, binding.weights_changed
        self._first_states = self.generators()

    def sync(self) -> None:
        self.binding.sync(adopt=True)

    def sync_settings(self) -> None:
        self.binding.take_settings()

    def same_name(self, name: str) -> str:
        return plain_name(self._model.numbered.get(name, name))

    def capture(self, frozen: bool) -> dict[str, Any]:
        binding, groups = self.binding, self.binding.owner.param_groups
        unreadable = [
            name for name, x in binding.loan.lent.items() if x.obstacle and not is_lazy(x.tensor)
        ]
        if unreadable and frozen:
            raise CheckpointError(
                f"cannot save {listed(unreadable)}: the first {binding.loan.lent[unreadable[0]].obstacle}. "
                + LEAVE_THEM_OUT
            )
        notes = binding.states.all_notes(binding.state, binding.loan)
        return {
            **self._model_state().capture(frozen),
            "config": binding.run.catalog.config.to_json(),
            # The run has the hyperparameters, other than those of an empty group.
            "groups": [
                stored(
                    other_values(x) if x["params"] else x, f"param_groups[{i}]", self._model.given
                )
                for i, x in enumerate(groups)
            ],
            "members": regrouping.members(binding),
            "notes": {name: stored(own, f"the state of {name!r}") for name, own in notes.items()},
        }

    def diverged(self) -> list[str]:
        """A skipped batch can still poison batch norm's statistics. An infinity may be a mask's."""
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

    def restore(self, saved: Any) -> None:
        binding, attachment = self.binding, _checked(saved)
        self._model_state().restore(dict(attachment))
        same_config = upgrade.is_config(attachment.config, binding.run.catalog.config)
        binding.show()
        binding.states.set_notes(binding.state, binding.loan, revived(attachment.notes))
        regrouping.resume(
            binding, attachment.members, revived(attachment.groups) if same_config else []
        )

    def _model_state(self) -> ModelState:
        self._model.reshard()
        self._model.check_not_replaced(self._model.parameters)
        return ModelState(self._model)


def binding_of(optimizer: Any) -> Binding:
    """Through any wrapper that a trainer has put around it."""
    while not hasattr(optimizer, "inner"):
        optimizer = optimizer.optimizer
    return cast(TorchCompanion, run_of(optimizer).companions[NAME]).binding


def _checked(saved: Any) -> _Attachment:
    return validated(_Attachment, saved or {}, "the checkpoint's torch attachment")
