"""Runs a config under Lightning."""

import math
from typing import Any

from updaters.config.clipping import ClipElementWiseAbsoluteValue, GlobalNorm
from updaters.config.training import TrainingConfig
from updaters.errors import ConfigError, require

lightning = require("lightning.pytorch", "lightning")

from updaters.interop.torch import trainers  # noqa: E402
from updaters.interop.torch.optimizer import Optimizer  # noqa: E402
from updaters.training.run import run_of  # noqa: E402

__all__ = ["attach"]


def attach(module: Any, config: trainers.Source, **options: Any) -> dict[str, Any]:
    """What `configure_optimizers` returns, for a config, a mapping or a file.

    `options` are those of `ut.Optimizer`.
    """
    parsed, trainer = trainers.read(config), module.trainer
    if trainer.gradient_clip_val and parsed.clip and trainer.gradient_clip_algorithm == "value":
        raise trainers.contradiction("gradient_clip_algorithm", "value", parsed.clip.to_json())
    trainers.check_same_clip(parsed, "gradient_clip_val", trainer.gradient_clip_val)
    if module.automatic_optimization:
        name = "accumulate_grad_batches"
        setattr(trainer, name, trainers.accumulation(parsed, name, getattr(trainer, name), options))
        parsed = parsed.replace(accumulate=1)
    if trainers.frees_gradients(options):
        parsed = _with_trainers_clip(parsed, trainer)
    if parsed.clip is not None:
        trainer.gradient_clip_val = None
    length = _length(trainer, parsed.accumulate)
    optimizer = Optimizer(module, trainers.filled(parsed, length), **options)
    trainers.check_lasts(optimizer, length)
    trainers.join_replicas(optimizer, trainer.model)
    # It goes first, so that a checkpoint has the plateau's latest observation.
    trainer.callbacks = [
        _Loop(optimizer),
        *(x for x in trainer.callbacks if not isinstance(x, _Loop)),
    ]
    return {"optimizer": optimizer}


def _with_trainers_clip(config: TrainingConfig, trainer: Any) -> TrainingConfig:
    """The config with the trainer's clipping in it, since Lightning will see no gradients to clip."""
    if getattr(trainer.precision_plugin, "scaler", None) is not None:
        raise ConfigError(
            'float16 scales gradients after backward. Use bfloat16, or gradients="keep".'
        )
    if config.clip is not None or not (limit := trainer.gradient_clip_val):
        return config
    by_value = trainer.gradient_clip_algorithm == "value"
    return config.replace(
        clip=ClipElementWiseAbsoluteValue(threshold=limit)
        if by_value
        else GlobalNorm(max_norm=limit)
    )


def _length(trainer: Any, accumulate: int) -> trainers.Length:
    steps, epochs = trainer.estimated_stepping_batches, trainer.max_epochs
    if not 0 < steps < math.inf:
        return trainers.Length(None, None)
    each = trainer.num_training_batches / trainer.accumulate_grad_batches
    if 0 < each < math.inf:
        epochs = math.ceil(steps / math.ceil(each))
    return trainers.Length(max(int(steps) // accumulate, 1), epochs if (epochs or 0) > 0 else None)


class _Loop(lightning.Callback):  # type: ignore[name-defined,misc]
    """A callback that tells the run of epochs and metrics, and swaps the evaluation weights in and out.

    So a checkpoint's model is the one that was evaluated, and its optimizer has the training weights.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        trainers.set_epoch(self._optimizer, trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._optimizer.train()
        trainers.set_epoch(self._optimizer, trainer.current_epoch)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._optimizer.eval(average=True)

    on_train_end = on_validation_start

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._observe(trainer)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if not trainer.enable_validation:
            self._observe(trainer)

    def _observe(self, trainer: Any) -> None:
        if (config := self._optimizer.inner.config).plateau is not None:
            metric = trainers.monitored(config, trainer.callback_metrics)
            mean = trainer.strategy.reduce(metric.to(trainer.strategy.root_device, copy=True))
            trainers.observe(self._optimizer, mean.item())

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        before = (run := run_of(self._optimizer)).training_weights
        self._optimizer.eval(average=True)
        if run.training_weights is not before:
            checkpoint["state_dict"] = trainer.strategy.lightning_module_state_dict()
            if "optimizer_states" in checkpoint:
                states = map(trainer.strategy.optimizer_state, trainer.optimizers)
                checkpoint["optimizer_states"] = [*states]
