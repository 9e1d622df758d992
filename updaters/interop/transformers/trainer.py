"""`attach`, and the methods that it puts in front of a Trainer's own."""

import sys
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

import transformers

from updaters.config.schedule import Schedule
from updaters.config.training import TrainingConfig
from updaters.errors import ConfigError
from updaters.interop.torch import trainers
from updaters.interop.torch.optimizer import Optimizer
from updaters.interop.torch.trainers import Length, contradiction
from updaters.interop.transformers import arguments
from updaters.training.evaluate import trains_elsewhere
from updaters.training.run import run_of

T = TypeVar("T")
_Base: Any = transformers.Trainer if TYPE_CHECKING else object


def attach(trainer: T, config: trainers.Source, **options: Any) -> T:
    """Have a Trainer train by a config, a mapping or a file. `options` are those of `ut.Optimizer`.

    The optimizer is made when training begins, from the final model and the length of the run.
    """
    own: Any = trainer
    if not all(hasattr(own, name) for name in _REPLACED):
        raise ConfigError(f"attach takes a Trainer of transformers 5.27 or later, got {type(own)}.")
    is_first = not isinstance(own, _Attached)
    if is_first and (own.optimizer or own.lr_scheduler or own.optimizer_cls_and_kwargs):
        raise ConfigError("the trainer has an optimizer or a scheduler already. Leave that out.")
    if own.is_deepspeed_enabled:
        raise ConfigError("DeepSpeed makes its own optimizer. Use DDP or FSDP2 with attach.")
    if own.args.fp16 and trainers.frees_gradients(options):
        raise ConfigError('fp16 scales gradients after backward. Use bf16, or gradients="keep".')
    parsed = trainers.read(config)
    arguments.merged(parsed, own.args)
    name = "gradient_accumulation_steps"
    setattr(own.args, name, trainers.accumulation(parsed, name, getattr(own.args, name), options))
    if is_first:
        own.__class__ = _with_our_methods(own.__class__)
        own.add_callback(_Steps(own))
    own.take(parsed, options)
    return trainer


@cache
def _with_our_methods(kind: Any) -> type:
    return type(kind.__name__, (_Attached, kind), {"__module__": kind.__module__})


class _Attached(_Base):  # type: ignore[misc]
    """The methods that `attach` puts in front of a Trainer's own.

    Evaluating or saving swaps the evaluation weights in, until the next step begins. So a checkpoint's
    model is the one that was evaluated, and its optimizer has the training weights.
    """

    optimizer: Any
    lr_scheduler: Any

    def take(self, config: TrainingConfig, options: dict[str, Any]) -> None:
        self._config, self._options, self._length = config, options, Length(None, None)
        self._ours: Optimizer | None = None
        self._rates: dict[str, float] = {}

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
        """Note the run's length, and drop the last optimizer: each call of `train` makes a new one."""
        epochs, *_, steps = values = super().set_initial_training_values(*args, **kwargs)
        self._length = Length(steps, None if epochs == sys.maxsize else epochs)
        self.optimizer = self.lr_scheduler = self._ours = None
        return values

    def create_optimizer_and_scheduler(self, num_training_steps: int) -> None:
        self._length = self._length._replace(steps=num_training_steps)
        super().create_optimizer_and_scheduler(num_training_steps)

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is None:
            model = self.model if model is None else model
            filled = trainers.filled(self._config, self._length)
            config, is_trainers_decay = arguments.merged(filled, self.args)
            # Trainer's own two groups, so that either can resume what the other has saved.
            decays = set(self.get_decay_parameter_names(model))
            groups: list[dict[str, Any]] = [{"params": []}, {"params": []}]
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    groups[0 if name in decays else 1]["params"].append(parameter)
            if is_trainers_decay:
                groups[1]["weight_decay"] = 0.0
            ours = Optimizer(groups, config, model=model, **self._options)
            trainers.check_lasts(ours, self._length)
            self.optimizer = self._ours = ours
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        ours, args = self._ours, self.args
        if self.lr_scheduler is not None or ours is None:
            return super().create_scheduler(num_training_steps, optimizer)
        schedules = [x for x in trainers.rates(ours) if isinstance(x, Schedule)]
        changed = [
            x for x in ("lr_scheduler_type", "warmup_steps") if arguments.is_changed(args, x)
        ]
        has_plateau = ours.inner.config.plateau is not None
        if schedules:
            arguments.check_same_schedule(schedules[0], args, num_training_steps)
        elif has_plateau and changed and args.lr_scheduler_type != "constant":
            raise contradiction(changed[0], getattr(args, changed[0]), "a plateau")
        elif not has_plateau and not any(map(trains_elsewhere, ours.inner.layout.values())):
            return super().create_scheduler(num_training_steps, optimizer)
        elif changed and not has_plateau:
            # A schedule-free rule's rate does not decay, unless the arguments ask for that.
            kind = (
                args.lr_scheduler_type if "lr_scheduler_type" in changed else "constant_with_warmup"
            )
            self.lr_scheduler = transformers.get_scheduler(
                kind, self.optimizer, args.get_warmup_steps(num_training_steps), num_training_steps,
                args.lr_scheduler_kwargs,
            )  # fmt: skip
        self.lr_scheduler = self.lr_scheduler or ours.scheduler("manual")
        return self.lr_scheduler

    def before_training(self) -> None:
        assert self._ours is not None
        trainers.join_replicas(self._ours, self.model_wrapped)

    def before_step(self) -> None:
        assert self._ours is not None
        self._ours.train()
        if trainers.frees_gradients(self._options):
            run_of(self._ours).pull("edits")  # hooks the tensors that FSDP2 has swapped in
        trainers.set_epoch(self._ours, int((self.state.epoch or 0) + 1e-9))

    def before_update(self) -> None:
        assert self._ours is not None
        self._rates = trainers.rates_to_log(self._ours)

    def to_evaluation_weights(self) -> None:
        if self._ours is not None:
            self._ours.eval(average=True)

    # The step clips and measures the gradients, in the pass that it makes anyway.

    def _clip_grad_norm(self, model: Any) -> None:
        return None

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> None:
        return None

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self._ours is not None and "learning_rate" in logs:
            norm = None if (report := self._ours.report) is None else report.grad_norm
            logs |= self._rates | ({} if norm is None else {"grad_norm": norm})
        super().log(logs, *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self.to_evaluation_weights()
        return super().evaluate(*args, **kwargs)

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        metrics = super()._evaluate(*args, **kwargs)
        if self._ours and self._config.plateau and not kwargs.get("skip_scheduler"):
            trainers.observe(self._ours, trainers.monitored(self._config, metrics))
        return metrics

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        self.to_evaluation_weights()
        return super().predict(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        self.to_evaluation_weights()
        return super().save_model(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.to_evaluation_weights()
        return super()._finalize_training(*args, **kwargs)


# Trainer's private methods that must be there to be replaced.
_REPLACED = [name for name, x in vars(_Attached).items() if name[0] == "_" and callable(x)]


class _Steps(transformers.TrainerCallback):  # type: ignore[misc]
    """A callback that passes the training loop's events on to the attached trainer."""

    def __init__(self, trainer: _Attached) -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer.before_training()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._trainer.before_step()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._trainer.before_update()
