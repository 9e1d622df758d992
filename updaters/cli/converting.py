"""`updaters convert` and `updaters average`: a model file made from others."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from updaters.arrays import Array, converted, float_dtype, is_float
from updaters.checkpoint.places import locate
from updaters.checkpoint.source import Source
from updaters.cli.files import check_target, kind_of, open_optimizer, open_source
from updaters.cli.output import progress, say, tracked
from updaters.cli.scanning import buffers_in, model_buffers, tensors_for
from updaters.cli.trainer_folders import state_of
from updaters.cli.weights import nonfinite_in, tensors_of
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
from updaters.training.rebuild import Matching, RebuildReport, carried, check_drops
from updaters.training.run import Run, run_of
from updaters.training.transfer import same_names


def checked_suffix(target: str, force: bool, average: bool) -> str:
    suffix = check_target(target, force, (".ckpt", ".zip", ".safetensors"))
    if average and suffix != ".safetensors":
        raise ConfigError(
            "--average exports weights alone, so the output must end in .safetensors."
        )
    return suffix


def write(
    optimizer: Optimizer,
    target: str,
    suffix: str,
    average: bool,
    drop: Drop,
    dtype: str | None = None,
) -> None:
    if dtype is not None and suffix == ".zip":
        raise ConfigError("--dtype cannot change a DL4J network, which has its own dataType.")
    with progress("writing"):
        if suffix == ".zip":
            dl4j.save(optimizer, target, drop=drop)
        elif suffix == ".safetensors":
            from updaters.interop import safetensors

            safetensors.save(optimizer, target, average=average, dtype=dtype)
            if not average and optimizer.config.ema is not None:
                warn(f"{target} has the trained weights. For their moving average, pass --average.")
        else:
            (optimizer if dtype is None else _in_dtype(optimizer, dtype)).save(target)
    say(f"wrote {target}")


def _in_dtype(optimizer: Optimizer, name: str) -> Optimizer:
    """A copy of the run with its weights in another dtype.

    Master weights and state follow, as after torch's `model.to(dtype)`.
    """
    run, dtype = run_of(optimizer), float_dtype(name)
    if run.absent:
        raise ConfigError(
            "the file has only checksums of its frozen weights, so --dtype cannot change them."
        )
    floats = [x for x in run.layout.values() if is_float(x.dtype)]
    before = {x.name: x.geometry.view(run.memory.precise_weights(x.name)) for x in floats}
    after = {name: converted(x, dtype, name) for name, x in before.items()}
    specs = [replace(x, dtype=dtype) if x.name in after else x for x in run.layout.values()]
    layout = Layout.of(run.layout.config, specs, run.layout.tied, run.layout.aliases)
    new, _ = _carried(run, layout, {**run.params, **after})
    for key, weights in before.items():
        if master := new.memory.parts[key].get("master"):
            master.assign(layout[key].geometry.flatten(weights))
    return over(new, Optimizer)


def _carried(old: Run, layout: Layout, weights: Mapping[str, Array]) -> tuple[Run, RebuildReport]:
    """The same model under another layout."""
    arrays, matching = {name: weights[name] for name in layout}, Matching(same_names(layout))
    return carried(old, layout, matching, lambda: from_values(layout, arrays, old.team), True)


def under(config: TrainingConfig, optimizer: Optimizer, drop: Drop) -> Optimizer:
    """The run under another config, with all the state that the new config can use."""
    old = run_of(optimizer)
    if config == old.layout.config:
        return optimizer
    check_patterns(layout := old.layout.changed(config), old.layout)
    check_drops(old, config, Drops(drop))
    _check_same_training(old, layout)
    new, report = _carried(old, layout, old.params)
    new.set_absent(old.absent)
    if lost := [name for name in report.dropped if not old.layout[name].idle]:
        which = "any parameter" if not report.kept else listed(lost)
        say(f"the new config has no use for the state of {which}")
    before, after = old.progress.hyperparameters, new.progress.hyperparameters
    before.warn_of_jump(after, same_names(layout), optimizer.iteration, optimizer.epoch)
    return over(new, Optimizer)


def latest(paths: Sequence[str], count: int, layers: Sequence[str]) -> list[str]:
    """The last `count` files by iteration, since a shell lists step10 before step8.

    Ties stay in their order.
    """

    def iteration(path: str) -> int:
        if (kind := kind_of(path)) is Kind.SAFETENSORS:
            return state_of(path).global_step
        if kind is not Kind.CHECKPOINT:
            return open_optimizer(path, layers, for_weights=True).iteration
        with Source.open(locate(path)) as source:
            return source.run.iteration

    return sorted(paths, key=iteration)[-count:]


def _check_same_training(old: Run, layout: Layout) -> None:
    """Refuse a config that does not fit the file's missing weights or accumulated gradients."""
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


def averaged(paths: Sequence[str], layers: Sequence[str], for_weights: bool) -> Optimizer:
    """The run that is furthest on, with the mean of all their weights."""
    with ExitStack() as files:
        sources = [files.enter_context(open_source(x, layers)) for x in tracked(paths, "files")]
        last = max(reversed(range(len(paths))), key=lambda index: sources[index].run.iteration)
        _check_alike(sources, sources[last])
        optimizer = open_optimizer(paths[last], layers, for_weights=for_weights)
        run = run_of(optimizer)
        for name in tracked(run.layout, "averaging"):
            if is_float(run.layout[name].dtype) and name not in run.absent:
                _average_parameter(run, name, sources)
        each = [*map(tensors_of, sources)]
        for attachment in run.attachments.values():
            for name, values in buffers_in(attachment).items():
                own = (x[name].whole() for x in each)
                if is_float(values.dtype):
                    attachment["buffers"][name] = _mean(own).astype(values.dtype)
                elif values.ndim > 1 and not all(np.array_equal(x, values) for x in own):
                    raise CheckpointError(
                        f"{name!r} differs between the files, and is quantized or no float, so it has "
                        "no mean. Average the weights from before they were quantized."
                    )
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
        if names := nonfinite_in(source):
            raise CheckpointError(
                f"{source.name} has non-finite weights in {listed(names)}. Leave it out."
            )


def _average_parameter(run: Run, name: str, sources: Sequence[Source]) -> None:
    """Average its weights, and with them its master, its EMA and any slot that starts at the weights."""
    parameter, weights, parts = run.layout[name], run.memory.weights(name), run.memory.parts[name]

    def mean_of(*arrays: str) -> Array:
        """Each file gives the first of these that it has, and else its weights."""

        def values(source: Source) -> Array:
            if name not in source.run.parameters:  # a safetensors file took a buffer for a weight
                return model_buffers(source)[name]
            known = tensors_for(source, name)
            if array := next((x for x in arrays if x in known), None):
                return known[array].whole()
            weights = known["params"].whole()
            return precise(known["master"].whole(), weights) if "master" in known else weights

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
    """The mean in float64. A value that is the same in all arrays, even an infinity, stays exact."""
    iterator = (np.asarray(x, np.float64) for x in arrays)
    first = next(iterator)
    origin = np.where(np.isfinite(first), first, 0)
    total, count = first - origin, 1
    for values in iterator:
        total += values - origin
        count += 1
    return np.asarray(origin + total / count)
