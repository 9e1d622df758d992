"""Weights without a run: those of a safetensors model, or of a checkpoint whose rule is unknown."""

from functools import partial

from updaters.arrays import Geometry, is_float
from updaters.checkpoint import health
from updaters.checkpoint.source import Source
from updaters.cli.scanning import Tensor, measured, model_buffers, tensors_for, values_of
from updaters.config.training import TrainingConfig
from updaters.config.updater import UpdaterConfig, overrides
from updaters.errors import CheckpointError
from updaters.training.attachment import buffers_of
from updaters.training.optimizer import Optimizer
from updaters.training.run import run_of

# For weights that are only read. It keeps nothing beside them.
WITHOUT_STATE = TrainingConfig.parse(
    {"updater": {"type": "Sgd"}, "groups": {"match": "*", "frozen": True}}
)


class Weights(Source):
    """A safetensors model, seen as a checkpoint. Its config and counters mean nothing."""


def tensors_of(source: Source) -> dict[str, Tensor]:
    """A source's weights and model buffers together, since safetensors does not tell them apart."""
    each = {name: tensors_for(source, name) for name in source.run.parameters}
    tensors = {name: own["params"] for name, own in each.items() if "params" in own}
    return tensors | {
        name: Tensor(Geometry.ordered(x.shape), x.dtype, partial(iter, [x.ravel()]))
        for name, x in model_buffers(source).items()
    }


def nonfinite_in(source: Source) -> list[str]:
    """The names of the trained weights that are not finite. In safetensors, every weight counts."""
    if not isinstance(source, Weights):
        return health.scanned(source)
    return [x for x in source.run.parameters if measured(values_of(source, x, "params")).nonfinite]


def weights_alone(source: Source) -> Optimizer:
    """A run that has only the checkpoint's weights, masters, averages and buffers."""
    record, rules = source.run, UpdaterConfig.registered()
    known = {rules[x.updater] for x in record.parameters.values() if x.updater in rules}
    if record.evaluated_apart or any(overrides(x, "evaluation_weight") for x in known):
        raise CheckpointError(
            f"{source.name} is evaluated at other weights than it trains, and those need its config's "
            "own types. Register them in Python, and call updaters.interop.safetensors.save."
        )
    source.verify()
    stored = {name: tensors_for(source, name) for name in record.parameters}
    arrays = {name: own["params"].whole() for name, own in stored.items() if "params" in own}
    floats = {name: x for name, x in arrays.items() if is_float(x.dtype)}
    config = {
        "updater": {"type": "Sgd"},
        "ema": {} if record.config.get("ema") is not None else None,
    }
    run = run_of(optimizer := Optimizer(config, floats))
    run.progress.counts[:] = 1  # or the average would start again from the weights
    for name in floats:
        geometry, parts = run.layout[name].geometry, run.memory.parts[name]
        for kind in stored[name].keys() & parts:
            parts[kind].assign(geometry.flatten(stored[name][kind].whole()))
    run.attachments.update(source.extras()[1])
    buffers_of(run).update({name: x for name, x in arrays.items() if name not in floats})
    return optimizer
