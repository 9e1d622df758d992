"""What a checkpoint holds of a torch optimizer beside its run: the model's state and users' keys."""

import json
from contextlib import suppress
from typing import Any, cast

import numpy as np
from pydantic import ConfigDict, Field

from updaters.checkpoint.records import ByName, List, Record, validated
from updaters.errors import listed, warn
from updaters.interop.torch import regrouping
from updaters.interop.torch.binding import Binding
from updaters.interop.torch.equivalents import other_values
from updaters.interop.torch.model_state import ModelState, revived, storable
from updaters.interop.torch.naming import same_name
from updaters.training.run import run_of

NAME = "torch"


class _Attachment(Record):
    model_config = ConfigDict(arbitrary_types_allowed=True, extra="ignore")

    buffers: ByName[np.ndarray] = Field(default_factory=dict)
    others: ByName[Any] = Field(default_factory=dict)
    config: str = "null"
    groups: List[ByName[Any]] = Field(default_factory=list)
    members: List[List[str]] | None = None
    notes: ByName[ByName[Any]] = Field(default_factory=dict)


class TorchCompanion:
    advice = (
        "To carry its state into a changed model, build the model as it was saved and restore that. "
        "Then change the model, and call optimizer.rebuild(model)."
    )
    same_name = staticmethod(same_name)

    def __init__(self, binding: Binding) -> None:
        self.binding, self._model = binding, binding.model
        self.sync, self.gather = binding.sync, binding.gather
        self.weights_changed = binding.weights_changed

    def capture(self) -> dict[str, Any]:
        binding, groups, state = self.binding, self.binding.owner.param_groups, self._model_state()
        if self._model.module is None:
            binding.warn_once(
                "the optimizer was given parameters, so it cannot see the model's buffers and extra "
                "state, and saves none. If the model has any, give the optimizer the model itself."
            )
        lost = [name for name, lent in binding.loan.lent.items() if lent.obstacle]
        notes = binding.states.all_notes(binding.state, binding.loan)
        captured = {
            **state.capture(lost),
            "config": binding.run.catalog.config.to_json(),
            # The run has the hyperparameters, other than those of an empty group.
            "groups": [storable(other_values(x) if x["params"] else x, lost) for x in groups],
            "members": regrouping.members(binding),
            "notes": {name: storable(own, lost) for name, own in notes.items()},
        }
        if lost:
            warn(f"a checkpoint cannot hold {listed(dict.fromkeys(lost))}, which are left out.")
        return captured

    def check(self, saved: Any) -> list[str]:
        return list(self._model_state().faults(dict(_checked(saved))))

    def restore(self, saved: Any) -> None:
        binding, attachment, same_config = self.binding, _checked(saved), False
        self._model_state().restore(dict(attachment))
        with suppress(ValueError):
            same_config = json.loads(attachment.config) == binding.run.catalog.config.to_dict()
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
