"""What saving and restoring ask of an adapter's model, beside the parameters that the run steps."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from updaters.training.run import Run

GENERATORS = "generators"  # the attachment that holds each rank's random generators
BUFFERS = "model"  # the attachment that holds the model's buffers, unless an adapter's does


class ModelAttachment(Protocol):
    """A framework's live model, which a checkpoint holds as the attachment `key`."""

    key: str
    advice: str
    """What an error tells users to do, to carry a checkpoint into a changed model."""

    def same_name(self, name: str) -> str:
        """Normalize a parameter's name, so that it is the same whichever wrapper or release gave it."""

    def capture(self, run: "Run", frozen: bool) -> Any:
        """What a checkpoint holds of the model. Raises if something cannot be saved.

        Without `frozen`, weights that do not train are left out.
        """

    def buffers(self) -> dict[str, Any]:
        """The model's buffers, as arrays over its own memory."""

    def diverged(self) -> list[str]:
        """The names of the model's tensors that hold a NaN, other than those that the run steps."""

    def generators(self) -> dict[str, bytes]:
        """The states of this process's random generators, by device."""

    def has_drawn(self) -> bool:
        """Whether the random generators have been used since the optimizer was made."""

    def set_generators(self, states: Mapping[str, bytes]) -> None: ...

    def check(self, saved: Any) -> list[str]:
        """The reasons why `saved` does not fit the model. `saved` is None if the file has none."""

    def restore(self, run: "Run", saved: Any) -> None: ...


def all_attachments(run: "Run", frozen: bool = True) -> dict[str, Any]:
    own = {name: x for name, x in run.attachments.items() if name != BUFFERS or _buffers_in(x)}
    return own | ({run.model.key: run.model.capture(run, frozen)} if run.model else {})


def _buffers_in(attachment: Any) -> dict[str, Any] | None:
    buffers = attachment.get("buffers") if isinstance(attachment, dict) else None
    return buffers if isinstance(buffers, dict) else None


def buffers_of(run: "Run") -> dict[str, Any]:
    """The arrays that are saved but not trained, wherever the run keeps them."""
    if run.model is not None:
        return run.model.buffers()
    each = (x for x in map(_buffers_in, run.attachments.values()) if x is not None)
    if (found := next(each, None)) is None:
        found = run.attachments.setdefault(BUFFERS, {"buffers": {}})["buffers"]
    return found


def rename_buffers(run: "Run", renamed: Callable[[str], str]) -> None:
    """Replace a rebuilt run's buffers by copies under their new names."""
    for key, attachment in run.attachments.items():
        if (buffers := _buffers_in(attachment)) is not None:
            copies = {renamed(name): copy.copy(x) for name, x in buffers.items()}
            run.attachments[key] = attachment | {"buffers": copies}
