"""Makes a class with a signature in torch's manner for each rule: `AdamW`, `Lion` and the rest."""

import inspect
from typing import Any

import torch

from updaters.config.schedule import Schedule
from updaters.config.settings import Settings
from updaters.config.training import TrainingConfig
from updaters.config.updater import UpdaterConfig
from updaters.errors import ConfigError, suggest
from updaters.interop.torch import twins
from updaters.interop.torch.optimizer import Optimizer, model_of
from updaters.interop.torch.param_group import plain
from updaters.interop.torch.start import started

_OPTIONS = {
    name: x.default
    for name, x in inspect.signature(Optimizer).parameters.items()
    if x.kind is x.KEYWORD_ONLY
}
_FIELDS = {name: x.default for name, x in TrainingConfig.model_fields.items() if name != "updater"}
_Argument = inspect.Parameter


def classes() -> dict[str, type[Optimizer]]:
    """A class by name for each of torch's optimizers that we match, and for each other built-in rule."""
    theirs = {x.__name__: x for x in twins.CLASSES if x is not torch.optim.SparseAdam}
    taken = {*map(str.lower, theirs), "noop"}
    ours = {
        name: rule
        for name, rule in UpdaterConfig.registered().items()
        if rule.__module__.startswith("updaters.")
        and name.lower() not in taken
        and twins.twin_of(rule()) is None
    }
    return {name: _class(name, x) for name, x in (theirs | ours).items()}


def _class(name: str, source: Any) -> type[Optimizer]:
    """The class for `source`, which is one of torch's optimizers or one of our rules."""
    twin = source if issubclass(source, torch.optim.Optimizer) else None
    own = _torchs_arguments(twin) if twin else _rules_arguments(source())
    defaults = {x.name: x.default for x in own}
    rule = twins.read(twin, defaults, None).updater if twin else source()
    known = {*defaults} | {x for y in twins.fields_by_key(rule).values() for x in y}
    fields = {
        x: y for x, y in rule if x not in known and x not in ("learning_rate", "epsilon_mode")
    }
    further = {**dict.fromkeys(("foreach", "fused")), **fields, **_FIELDS, **_OPTIONS}
    own += [_argument(x, y, keyword=True) for x, y in further.items() if x not in known]
    first = [
        _Argument(x, _Argument.POSITIONAL_OR_KEYWORD, annotation=Any) for x in ("self", "params")
    ]
    signature = inspect.Signature(first + own, return_annotation=None)

    def __init__(self: Any, *positional: Any, **keywords: Any) -> None:
        for key in keywords.keys() - signature.parameters.keys():
            raise TypeError(
                f"{name} takes no argument {key!r}. {suggest(key, signature.parameters)}"
            )
        bound = signature.bind(self, *positional, **keywords)
        given = {*bound.arguments}
        bound.apply_defaults()
        _start(self, twin, rule, bound.arguments, given)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    __init__.__annotations__ = {x.name: x.annotation for x in signature.parameters.values()}
    about = f"torch's {name}" if twin else f"The rule `updaters.{name}`"
    members = {"__init__": __init__, "__doc__": f"{about}. A config's fields are further keywords."}
    return type(name, (Optimizer,), members | {"__module__": __package__})


def _argument(name: str, default: Any, keyword: bool) -> inspect.Parameter:
    kind = _Argument.KEYWORD_ONLY if keyword else _Argument.POSITIONAL_OR_KEYWORD
    return _Argument(name, kind, default=default, annotation=Any)


def _torchs_arguments(twin: type) -> list[inspect.Parameter]:
    _, *others = inspect.signature(twin).parameters.values()
    return [_argument(x.name, x.default, x.kind is x.KEYWORD_ONLY) for x in others]


def _rules_arguments(rule: UpdaterConfig) -> list[inspect.Parameter]:
    shown: dict[str, Any] = {"lr": rule.learning_rate_at(0)}
    for key in ("betas", "momentum", "eps", "weight_decay"):
        if fields := twins.fields_by_key(rule).get(key):
            values = tuple(getattr(rule, x) for x in fields)
            shown[key] = values if len(values) > 1 else values[0]
    return [
        *(_argument(*x, keyword=False) for x in shown.items()),
        _argument("maximize", False, True),
    ]


def _start(
    optimizer: Any, twin: Any, default: UpdaterConfig, arguments: dict[str, Any], given: set[str]
) -> None:
    """Initialize an optimizer from its class's `arguments`. `given` names those that the caller passed."""
    options = {key: arguments[key] for key in _OPTIONS}
    values = {
        x: plain(y)
        for x, y in arguments.items()
        if x not in ("self", "params", *_OPTIONS, *_FIELDS)
    }
    fields = {
        key: arguments[key] for key in _FIELDS if key in given and arguments[key] != _FIELDS[key]
    }
    if values.get("differentiable"):
        raise ConfigError("differentiable=True is not possible, since our step is not.")
    config, is_torchs = _config(twin, default, values, fields)
    model = model_of(arguments["params"], options.pop("model"))
    is_usual = all(options[key] == _OPTIONS[key] for key in options if key != "gradients")
    if is_torchs and is_usual and not model.is_given_whole:
        flags = inspect.signature(twin).parameters
        model.show_as_torch({key: values[key] for key in twins.EXECUTION if key in flags})
    # The groups keep a tensor lr, which the caller may write into, and SGD's keys for a later momentum.
    kept = {x: arguments[x] for x in ("dampening", "nesterov") if twin and arguments.get(x)}
    kept |= {"lr": arguments["lr"]} if torch.is_tensor(arguments["lr"]) else {}
    for group in model.groups:
        group.update(kept | group)
    run, tensors = started(model, config, options["sharded"], options["group"], options["roles"])
    optimizer._bind(model, run, tensors, options["on_config_change"], options["gradients"])  # noqa: SLF001
    optimizer.defaults.update(kept)


def _config(
    twin: Any, default: UpdaterConfig, values: dict[str, Any], fields: dict[str, Any]
) -> tuple[TrainingConfig, bool]:
    """The config for these arguments, and whether torch's own class would take the same."""
    keys = {"lr": ("learning_rate",), **twins.fields_by_key(default)}
    further = {x: values[x] for x, y in default if x in values and x not in keys and values[x] != y}
    if twin is None:
        for key, names in keys.items():
            further |= twins.split(key, names, values[key])
        settings = Settings(default)
    else:
        settings = twins.read(twin, values, None)
        further = {x: y for x, y in further.items() if x not in inspect.signature(twin).parameters}
    rule = settings.updater.replace(**further)
    is_torchs = twin and not (fields or further or any(isinstance(x, Schedule) for _, x in rule))
    config = TrainingConfig(updater=rule, **fields)
    config = config.replace(regularization=settings.regularization + config.regularization)
    if values.get("maximize"):
        config = config.replace(groups=[{"match": "*", "maximize": True}, *config.groups])
    return config, bool(is_torchs)
