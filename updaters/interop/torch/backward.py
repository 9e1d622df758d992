"""Takes each gradient as backward leaves it, and frees it: `gradients="release"` and `"8bit"`."""

import gc
import math
import sys
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.graph import increment_version
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from updaters.distributed.zero import Zero
from updaters.errors import ConfigError, GradientError, brief
from updaters.interop.torch.gradients import Reader
from updaters.interop.torch.tensors import Tensors
from updaters.step.gradients import Gradients
from updaters.training.release import Release, check_can_release
from updaters.training.run import Run
from updaters.training.sections import buckets
from updaters.training.stash import Stash
from updaters.training.step import StepReport
from updaters.training.team import Batch

Mode: TypeAlias = Literal["keep", "8bit", "release"]

# For each tensor, the one hook that takes its gradient, and a reference to that hook's run.
_hooks: Any = WeakIdKeyDictionary()


def let_go(tensors: Any) -> None:
    """Remove these tensors' hooks, so that an earlier optimizer no longer steps them in backward."""
    for tensor in tensors if _hooks else ():
        if (found := _hooks.pop(tensor, None)) is not None:
            found[0].remove()


@dataclass
class _Bucket:
    """Parameters whose gradients are taken together, once the last of them has come."""

    numbers: range
    reader: Reader
    wanted: float
    """How many gradients to wait for. With a tied weight it is infinite: until the end of backward."""
    arrived: set[Tensor] = field(default_factory=set)


class InBackward:
    """Hooks each parameter, to step it or store its gradient in 8 bits during backward.

    A gradient that no hook has taken stays where it is, and `step` finds it as usual.
    """

    def __init__(self, run: Run, mode: Mode, is_wrapped: bool) -> None:
        if mode not in ("8bit", "release"):
            raise ConfigError(
                f'gradients: expected "keep", "8bit" or "release", got {brief(mode)}.'
            )
        if is_wrapped or isinstance(run.team, Zero):
            raise _replicated(mode)
        if mode == "release":
            check_can_release(run.layout)
        self.mode, self._run = mode, weakref.ref(run)
        self.taken: dict[Tensor, type] = {}
        """The tensors whose gradients have gone since the last step, each with its own class."""
        self._buckets: dict[Tensor, _Bucket] = {}
        self._begun: dict[range, _Bucket] = {}
        self._stash: Stash | None = None
        self._task = -1
        self._has_looked_for_ddp = False
        weakref.finalize(self, _leave, self._run, self._buckets, self.taken)

    def watch(self, run: Run, views: Tensors, stepped: set[Tensor]) -> None:
        """Hook the `stepped` tensors, other than those that are stepped as copies, which wait for `step`."""
        names, shared = [*run.layout], set(run.layout.tied.values())
        self._views, hooked = views, {x for x in stepped if x.requires_grad}
        hooked -= {x for view in views.copies for x in views.sharing[view.name]}
        self._buckets.clear()
        for numbers in buckets(run.layout):
            reader = Reader(views, run.layout, hooked, own := names[numbers.start : numbers.stop])
            bucket = _Bucket(
                numbers, reader, len(reader.tensors) if shared.isdisjoint(own) else math.inf
            )
            self._buckets |= dict.fromkeys(reader.tensors, bucket)
        for tensor in self._buckets:
            if _hooks.get(tensor, (None, None))[1] is not self._run:
                let_go([tensor])
                hook = partial(_arrived, self._run)
                _hooks[tensor] = tensor.register_post_accumulate_grad_hook(hook), self._run  # type: ignore[no-untyped-call]

    def arrived(self, run: Run, tensor: Tensor) -> None:
        if (task := torch._C._current_graph_task_id()) != self._task:  # noqa: SLF001
            self._begin_backward(run, task)
        if tensor in self.taken:
            self._refuse_another(run, tensor)
        if (bucket := self._buckets.get(tensor)) is not None:
            bucket.arrived.add(tensor)
            self._begun[bucket.numbers] = bucket
            if len(bucket.arrived) == bucket.wanted:
                run.reading(partial(self._take, run, bucket))

    def _begin_backward(self, run: Run, task: int) -> None:
        self._check_can_begin()
        if self.mode == "release" and self.taken and run.stepper.opened is None:
            self.forget()  # a restore has ended that step
        self._task = task
        if task >= 0 and not _is_nested():
            Variable._execution_engine.queue_callback(partial(self._end_backward, run))  # noqa: SLF001

    def _end_backward(self, run: Run) -> None:
        for bucket in [*self._begun.values()]:
            run.reading(partial(self._take, run, bucket))

    def _take(self, run: Run, bucket: _Bucket) -> None:
        bucket.arrived.clear()
        del self._begun[bucket.numbers]
        gradients, tensors = bucket.reader.read()
        is_late = not self.taken.keys().isdisjoint(bucket.reader.tensors)
        if not isinstance(gradients, Gradients) or is_late:  # a sparse one is small, and can wait
            return
        if self.mode == "8bit":
            if self._stash is None or not (self.taken or self._stash.fits(run)):
                self._stash = Stash(run)
            flat = [x if x is None else x.as_strided((x.numel(),), (1,)) for x in gradients.arrays]
            self._stash.put(run, bucket.numbers, flat)
        else:
            if not isinstance(release := run.stepper.opened, Release):
                run.stepper.open(release := Release(run))
            try:
                release.take(run, bucket.numbers, gradients)
            except GradientError:
                self.forget()
                raise
            increment_version(tensors)
        for tensor in tensors:
            self.taken[tensor], tensor.grad = type(tensor), None
            tensor.__class__ = _without_gradient(type(tensor))

    def _check_can_begin(self) -> None:
        if torch.is_grad_enabled():
            raise ConfigError(
                f"gradients={self.mode!r} frees what backward(create_graph=True) would keep."
            )
        if not self._has_looked_for_ddp and dist.is_available() and dist.is_initialized():
            # It may have been put around the model after the optimizer was made.
            wrappers = (x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel))
            if any(x in self._buckets for wrapper in wrappers for x in wrapper.parameters()):
                raise _replicated(self.mode)
        self._has_looked_for_ddp = True

    def _refuse_another(self, run: Run, tensor: Tensor) -> None:
        """Raise for a tensor that got a second gradient after its first was freed."""
        tensor.grad, name = None, self._views.names[tensor]
        if is_nested := _is_nested():
            if self.mode == "release":
                run.stepper.open(None)
                run.tear("a backward pass")
            self.forget()
        advice = " If two checkpointed parts share it, pass use_reentrant=False." * is_nested
        raise GradientError(
            f"{name!r} got a second gradient before step, but with gradients={self.mode!r} its first "
            f"is gone. Call step after each backward.{advice}"
        )

    def before_step(self) -> list[Tensor]:
        """The tensors whose gradients were freed, with their own classes again.

        The step's quick check that no tensor has changed compares classes too.
        """
        _restore_classes(dict(self.taken))
        return [*self.taken]

    def step(self, run: Run, batch: Batch) -> StepReport:
        """Finish the step. `batch` has the gradients that are still in their tensors."""
        stash, release, has_any = self._stash, run.stepper.opened, bool(self.taken)
        self._end_step()
        if stash is not None and has_any:
            if not stash.fits(run):
                stash.clear()
                raise GradientError("the optimizer was changed after backward, so run that again.")
            return stash.step(run, batch)
        if not isinstance(release, Release):
            return run.stepper.step(run, batch, False)
        if batch.examples is not None or batch.unscale != 1:
            run.stepper.open(None)
            run.tear("a step that needed a scale")
            raise GradientError(
                'with gradients="release", backward has stepped already, so batch_size and grad_scale '
                "come too late. Divide the loss."
            )
        return release.finish(run, batch.gradients)

    def zero(self, run: Run) -> None:
        if isinstance(run.stepper.opened, Release):
            raise GradientError(
                'with gradients="release", backward has stepped already, which zero_grad cannot take '
                "back. Call step after each backward."
            )
        self.forget()

    def forget(self) -> None:
        self._end_step()
        if self._stash is not None:
            self._stash.clear()

    def _end_step(self) -> None:
        _restore_classes(self.taken)
        while self._begun:
            self._begun.popitem()[1].arrived.clear()


def _restore_classes(taken: dict[Tensor, type]) -> None:
    for tensor, kind in taken.items():
        tensor.__class__ = kind
    taken.clear()


def _leave(run: weakref.ref[Run], tensors: Collection[Tensor], taken: dict[Tensor, type]) -> None:
    _restore_classes(taken)
    let_go([x for x in tensors if _hooks.get(x, (None, None))[1] is run])


def _arrived(reference: weakref.ref[Run], tensor: Tensor) -> None:
    run: Any = reference()
    if run is not None:
        run.adapter.in_backward.arrived(run, tensor)


def _is_nested() -> bool:
    """Whether this backward pass was started by a reentrant checkpoint, inside another."""
    frame: Any = sys._getframe()  # noqa: SLF001
    while frame is not None:
        name = frame.f_code.co_name
        if name == "backward" and frame.f_globals["__name__"].endswith(".checkpoint"):
            return True
        frame = frame.f_back
    return False


@cache
def _without_gradient(kind: Any) -> type:
    """The class that a tensor has from when its gradient is freed until the step.

    Its `grad` is None, which torch's clipping would skip in silence. So it raises for that caller.
    """

    def grad(tensor: Tensor) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__")  # noqa: SLF001
        if caller == "torch.nn.utils.clip_grad":
            raise GradientError(
                "the gradients were freed in backward, so there are none to clip. "
                'Put GlobalNorm into the config, with gradients="8bit".'
            )
        return kind.grad.__get__(tensor)

    members = {
        "__slots__": (),
        "grad": property(grad, kind.grad.__set__),
        "__module__": kind.__module__,
    }
    return type(kind)(kind.__name__, (kind,), members)  # type: ignore[no-any-return]


def _replicated(mode: str) -> ConfigError:
    return ConfigError(
        f"gradients={mode!r} frees each gradient before DistributedDataParallel or sharded=True has "
        'averaged it. Use fully_shard, or gradients="keep".'
    )
