"""The processes that share a run. `Team` is a single one, and `distributed` subclasses it for several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from updaters.arrays import Array, DType
from updaters.checkpoint.lineage import Job, Lineage
from updaters.checkpoint.storage import Lock, Place
from updaters.state.layout import Layout
from updaters.state.memory import Memory
from updaters.state.parameter import Parameter
from updaters.state.part import Part
from updaters.state.views import Views
from updaters.step.gradients import Gradients
from updaters.step.plan import Exchange
from updaters.step.protocols import Reduce

if TYPE_CHECKING:
    from updaters.training.run import Run

T = TypeVar("T")


@dataclass(slots=True)
class Batch:
    """The gradients of one call of `step`."""

    gradients: Gradients
    examples: float | None
    """The batch size that the gradients are summed over, if one was given."""
    unscale: float
    """The factor that undoes the loss's scale."""
    to_clear: Sequence[Any]
    """The caller's arrays that `zero_grads` clears."""
    processes: int = 1
    """The number of processes that the gradients are summed over."""


class Team:
    """A team of one process. Its methods' docstrings say what they do in a team of several."""

    rank = 0
    size = 1
    sum: Reduce | None = None
    """All-reduces a small array. None if there are no other processes to sum over."""

    def pieces(self, layout: Layout) -> dict[str, range] | None:
        """The values of each parameter that this process steps; None for all of them."""
        return None

    def writes(self, name: str) -> bool:
        """Whether this process, of all that hold its piece of a parameter, saves it and sums it."""
        return True

    def cuts(self, parameter: Parameter) -> bool:
        """Whether a parameter is sharded, so that every process takes part in its step."""
        return False

    def exchange(self) -> Exchange | None:
        """The ranks that can share out a step's work on whole matrices, if there are several."""
        return None

    def shards(self, parameter: Parameter) -> tuple[range, ...]:
        """The piece of a parameter that each rank of the `exchange` holds."""
        return ()

    def gather(self, parameter: Parameter, piece: range, values: Array) -> Array:
        """All-gather an array that is sharded like a parameter, from each process's piece."""
        return values

    def whole(self, memory: Memory, parameter: Parameter) -> Array:
        """All of a parameter's weights, flat."""
        return memory.held[parameter.name]

    def whole_part(self, memory: Memory, parameter: Parameter, key: str) -> Part:
        """All of one of a parameter's arrays other than its weights, gathered from the processes."""
        return memory.parts[parameter.name][key]

    def writes_part(self, memory: Memory, parameter: Parameter, key: str) -> bool:
        """Whether this process saves its part of an array. An unsharded one goes with the first piece."""
        is_first = 0 in memory.pieces[parameter.name] or not parameter.geometry.size
        return self.writes(parameter.name) and (is_first or not parameter.is_aside(key))

    def job(self) -> Job | None:
        """The job that this process is in, if others may hold copies of the whole run."""
        return None

    def world_rank(self) -> int:
        """This process's rank in the whole job, by which its random generators are saved."""
        return 0

    def replicas(self) -> "Team | None":
        """The processes that are known to hold copies of the whole run, if there are several."""
        return None

    def starting_replicas(self) -> "Team | None":
        """`replicas`, if all of them are sure to be starting this run."""
        return None

    def all_resume(self) -> bool:
        """Wait until each of the `starting_replicas` has called this too, or has begun to train."""
        return True

    def agreed(self, model: str, metric: Callable[[], float]) -> float:
        """The mean of a metric over all the processes that step this run."""
        values = self.each(metric)
        return sum(values) / len(values)

    def check_same_start(self, run: Lineage, topic: str, iteration: int) -> None:
        """Raise if a replica has started from `topic` at another iteration. It waits for none."""

    def lock(self, topic: str) -> Lock | None:
        """A lock among the job's processes, for a place that has none."""
        return None

    def send_file(self, sender: int, source: Place | None, target: Path | None) -> None:
        """Copy the sender's `source` to each process that gives a `target`."""

    def check_agreement(self, layout: Layout) -> None:
        """Raise everywhere, unless all have the same config and the same model."""

    def start_alike(self, weights: Views) -> None:
        """Give every process the first one's weights."""

    def reduced_dtype(self, dtype: DType) -> DType:
        """The dtype of the gradients that `reduce` gives, for parameters of this dtype."""
        return dtype

    def reduce(self, run: "Run", prepare: Callable[..., Batch], *arguments: Any) -> Batch:
        """The sum of each process's batch, over this one's pieces. If one fails, all raise."""
        return prepare(*arguments)

    def publish(self, layout: Layout, weights: Views) -> None:
        """All-gather arrays that are laid out like the weights, each range from the rank that steps it."""

    def meet(self, purpose: str) -> None:
        """A barrier: wait until all processes have come for the same purpose."""

    def each(self, action: Callable[[], T], like: object = None) -> list[T]:
        """Run `action` on every process, and return all the results. If one fails, all raise.

        The results must be plain data. The processes check that they run the same function, by the
        name of `like` if `action` only wraps that.
        """
        return [action()]

    def together(self, action: Callable[[], T]) -> T:
        """Run `action` everywhere, and return this process's result. If one fails, all raise."""
        return action()

    def first(self, action: Callable[[], T]) -> T:
        """Run `action` on the first process alone, and give every process its outcome."""
        return action()


ALONE = Team()
