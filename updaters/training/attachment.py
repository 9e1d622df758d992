"""What saving and restoring ask of an adapter's model, beside the parameters that the run steps."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from updaters.training.run import Run

GENERATORS = "generators"  # the attachment that holds each rank's random generators


class ModelAttachment(Protocol):
    """A framework's live model, which a checkpoint holds as the attachment `key`."""

    key: str
    advice: str
    """How its users carry a checkpoint into a changed model."""

    def same_name(self, name: str) -> str:
        """A form in which the names of one parameter are equal, whichever release gave them."""

    def capture(self, run: "Run", frozen: bool) -> Any:
        """Raises if it would not be whole. Without `frozen`, weights that do not train are spared."""

    def diverged(self) -> list[str]:
        """What holds a NaN in the model, beside the weights that the run steps."""

    def generators(self) -> dict[str, bytes]:
        """The states of this process's random generators, by device."""

    def has_drawn(self) -> bool:
        """Whether those have changed since the optimizer was made."""

    def set_generators(self, states: Mapping[str, bytes]) -> None: ...

    def check(self, saved: Any) -> list[str]:
        """Why `saved` does not fit. It is None if the checkpoint has no such attachment."""

    def restore(self, run: "Run", saved: Any) -> None: ...


def all_attachments(run: "Run", frozen: bool = True) -> dict[str, Any]:
    return run.attachments | ({run.model.key: run.model.capture(run, frozen)} if run.model else {})
