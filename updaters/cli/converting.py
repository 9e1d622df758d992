"""`updaters convert` and `updaters average`: a model file made from others."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack

import numpy as np

from updaters.arrays import Array, is_float
from updaters.checkpoint import health
from updaters.checkpoint.places import locate
from updaters.checkpoint.source import Source
from updaters.cli.files import WITHOUT_STATE, check_target, kind_of, open_optimizer, open_source
from updaters.cli.output import progress, say, tracked
from updaters.cli.scanning import arrays_of, buffers_in, model_buffers, values_of
from updaters.config.training import TrainingConfig
from updaters.config.updater import FROM_WEIGHTS
from updaters.drops import Drop, Drops
from updaters.errors import CheckpointError, ConfigError, bullets, listed, warn
from updaters.file_kinds import Kind
from updaters.interop import dl4j
from updaters.state.layout import Layout
from updaters.state.memory import precise
from updaters.state.patterns import check_patterns
from updaters.training.create import from_values
from updaters.training.optimizer import Optimizer, over
from updaters.training.rebuild import Matching, carried, check_drops
from updaters.training.run import Run, run_of
from updaters.training.transfer import same_names


def checked_suffix(target: str, force: bool, average: bool) -> str:
    suffix = check_target(target, force, (".ckpt", ".zip", ".safetensors"))
    if average and suffix != ".safetensors":
        raise ConfigError(
            "--average exports weights alone, so the output must end in .safetensors."
        )
    return suffix


def write(optimizer: Optimizer, target: str, suffix: str, average: bool, drop: Drop) -> None:
    with progress("writing"):
        if suffix == ".zip":
            dl4j.save(optimizer, target, drop=drop)
        elif suffix == ".safetensors":
            from updaters.interop import safetensors

            safetensors.save(optimizer, target, average=average)
            if not average and optimizer.config.ema is not None:
                warn(f"{target} has the trained weights. For their moving average, pass --average.")
        else:
            optimizer.save(target)
    say(f"wrote {target}")


def under(config: TrainingConfig, optimizer: Optimizer, drop: Drop) -> Optimizer:
    """The run with another config, and all the state that this can use."""
    old = run_of(optimizer)
    if config == old.layout.config:
        return optimizer
    check_patterns(layout := old.layout.changed(config), old.layout)
    check_drops(old, config, Drops(drop))
    _check_same_training(old, layout)
    same, arrays = same_names(layout), {name: old.params[name] for name in layout}
    new, report = carried(
        old, layout, Matching(same), lambda: from_values(layout, arrays, old.team), True
    )
    new.set_absent(old.absent)
    if lost := [name for name in report.dropped if not old.layout[name].idle]:
        which = "any parameter" if not report.kept else listed(lost)
        say(f"the new config has no use for the state of {which}")
    before, after = old.progress.hyperparameters, new.progress.hyperparameters
    before.warn_of_jump(after, same, optimizer.iteration, optimizer.epoch)
    return over(new, Optimizer)


def latest(paths: Sequence[str], count: int, layers: Sequence[str]) -> list[str]:
    """By their iterations, since a shell lists step10 before step8. Ties stay in their order."""

    def iteration(path: str) -> int:
        if kind_of(path) is not Kind.CHECKPOINT:
            return open_optimizer(path, layers, WITHOUT_STATE).iteration
        with Source.open(locate(path)) as source:
            return source.run.iteration

    return sorted(paths, key=iteration)[-count:]


def _check_same_training(old: Run, layout: Layout) -> None:
    """Absent weights and accumulated gradients go over too, since the model is the same."""
    if trained := [name for name in old.absent if not layout[name].idle]:
        raise ConfigError(
            f"the file lacks the weights of {listed(trained)}, so they must stay frozen."
        )
    calls = old.progress.accumulation.calls
    if calls and (
        calls >= layout.config.accumulate
        or any(x.idle != old.layout[x.name].idle for x in layout.values())
    ):
        raise ConfigError(
            f"the file has {calls} accumulated gradients, so accumulate must stay above that, "
            "and the same parameters frozen. Or convert one that was saved right after an update."
        )


def averaged(paths: Sequence[str], layers: Sequence[str]) -> Optimizer:
    """The run that is furthest on, with the mean of all their weights."""
    with ExitStack() as files:
        sources = [
            files.enter_context(open_source(x, layers, WITHOUT_STATE))
            for x in tracked(paths, "files")
        ]
        last = max(reversed(range(len(paths))), key=lambda index: sources[index].run.iteration)
        _check_alike(sources, sources[last])
        optimizer = open_optimizer(paths[last], layers, WITHOUT_STATE)
        run = run_of(optimizer)
        for name in tracked(run.layout, "averaging"):
            if is_float(run.layout[name].dtype) and name not in run.absent:
                _average_parameter(run, name, sources)
        each = [model_buffers(source) for source in sources]
        for attachment in run.attachments.values():
            for name, values in buffers_in(attachment).items():
                if is_float(values.dtype):
                    attachment["buffers"][name] = _mean(x[name] for x in each).astype(values.dtype)
    return optimizer


def _check_alike(sources: Sequence[Source], last: Source) -> None:
    def shapes(source: Source) -> dict[str, object]:
        return {name: x.shape for name, x in model_buffers(source).items()} | {
            name: tuple(x.shape) if x.checksum is None else f"the checksum {x.checksum:x}"
            for name, x in source.run.parameters.items()
        }

    expected = shapes(last)
    for source in sources:
        found = shapes(source)
        if faults := [
            f"{name!r} is {found.get(name, 'absent')} there, and {expected.get(name, 'absent')} here"
            for name in found | expected
            if found.get(name) != expected.get(name)
        ]:
            raise CheckpointError(
                f"{last.name} has another model than {source.name}:{bullets(faults)}"
            )
        if names := health.nonfinite_in(source):
            raise CheckpointError(
                f"{source.name} has non-finite weights in {listed(names)}. Leave it out."
            )


def _average_parameter(run: Run, name: str, sources: Sequence[Source]) -> None:
    """A master, a moving average and a slot that starts at the weights are weights too."""
    parameter, weights, parts = run.layout[name], run.memory.weights(name), run.memory.parts[name]

    def mean_of(*arrays: str) -> Array:
        """Each file gives the first of these that it has, and else its weights."""

        def values(source: Source) -> Array:
            known = arrays_of(source, name)

            def read(array: str) -> Array:
                return known[array].view(np.concatenate([*values_of(source, name, array)]))

            if array := next((x for x in arrays if x in known), None):
                return read(array)
            weights = read("params")
            return precise(read("master"), weights) if "master" in known else weights

        return parameter.geometry.flatten(_mean(map(values, sources)))

    if not parameter.geometry.size:
        return
    weights[:] = mean = mean_of()
    if "master" in parts:
        parts["master"].assign(mean)
        weights[:] = parts["master"].flat
    for key, part in parts.items():
        if key != "master" and part.slot.initial is FROM_WEIGHTS:
            part.assign(mean_of(key.removeprefix("state/")))


def _mean(arrays: Iterable[Array]) -> Array:
    """In float64. Values that are the same in all, infinities too, stay exactly as they are."""
    iterator = (np.asarray(x, np.float64) for x in arrays)
    first = next(iterator)
    origin = np.where(np.isfinite(first), first, 0)
    total, count = first - origin, 1
    for values in iterator:
        total += values - origin
        count += 1
    return np.asarray(origin + total / count)
