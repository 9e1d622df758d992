"""The commands and their flags."""

from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any

import typer
from typer import Argument, Option

from updaters import __version__
from updaters.checkpoint.places import locate
from updaters.checkpoint.records import STORE_NAME
from updaters.cli import (
    checking,
    converting,
    diffing,
    files,
    history,
    inspecting,
    plotting,
    plotting_history,
    starting,
    verifying,
)
from updaters.cli.output import print_json, say
from updaters.config.length import is_filled
from updaters.config.schema import json_schema
from updaters.errors import ConfigError
from updaters.file_kinds import Kind

app = typer.Typer(
    help="Write and check optimizer configs, and look inside checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_MODEL = "A checkpoint, a DL4J zip, or a safetensors file, index or folder"
Saved = Annotated[str, Argument(help=f"{_MODEL}.")]
Model = Annotated[str | None, Option(help=f"{_MODEL}, to match.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Layers = Annotated[
    list[str] | None,
    Option("--layer", metavar="TYPE=KNOWN_TYPE", help="What a custom DL4J layer is laid out like."),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="PATH=VALUE", help="Change a value of the config, as in accumulate=4."),
]
Dropped = Annotated[
    list[str] | None,
    Option("--drop", metavar="PART", help="Accept the loss of a part of the run, such as ema."),
]
Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]
Average = Annotated[bool, Option("--average", help="Export the weights that the run evaluates at.")]


class Dtype(StrEnum):
    """The choices of `--dtype`."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT64 = "float64"


def _print(found: Any, as_json: bool, show: Callable[[Any], None]) -> None:
    (print_json if as_json else show)(found)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"updaters {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def init(
    target: Annotated[str, Argument(metavar="FILE", help="A .json or .yaml name.")] = "config.json",
    recipe: Annotated[
        str | None, Option(help="A whole config that fits any model; see --list.")
    ] = None,
    rule: Annotated[str | None, Option(help="The rule's type; by default AdamW.")] = None,
    schedule: Annotated[
        str | None, Option(help="The schedule's type; by default a constant.")
    ] = None,
    steps: Annotated[
        int | None,
        Option(min=10, max=2**53, help='The length: by default 1000, and "auto" in a recipe.'),
    ] = None,
    settings: Settings = None,
    list_types: Annotated[
        bool, Option("--list", help="List the recipes, rules and schedules instead.")
    ] = False,
    force: Force = False,
) -> None:
    """Write a config to start from."""
    if list_types:
        starting.show_types()
        return
    suffix = files.check_target(target, force, (".json", ".yaml", ".yml"))
    if recipe and (rule or schedule):
        raise ConfigError("a recipe has its own rule and schedule. Change them with --set.")
    first = (
        starting.recipe(recipe, steps)
        if recipe
        else starting.starter(rule or "AdamW", schedule, steps or 1000)
    )
    config = files.changed(first, settings)
    schema = starting.write(config, target, suffix)
    say(f"wrote {target},", f"and {schema} for your editor")


@app.command()
def check(
    config: Annotated[str, Argument(help="A JSON, TOML or YAML config, or a file that has one.")],
    model: Model = None,
    layers: Layers = None,
    as_json: AsJson = False,
    settings: Settings = None,
) -> None:
    """Validate a config; with a model, show its roles, groups and memory."""
    parsed = files.changed(files.open_config(config, layers or ()), settings)
    if model is not None:
        _print(checking.report(parsed, model, layers or ()), as_json, checking.show)
    elif as_json:
        print_json(parsed)
    else:
        say(config, f"is valid: {parsed.updater.type}, groups: {len(parsed.groups)}")


@app.command()
def inspect(
    checkpoint: Annotated[list[str], Argument(help=f"{_MODEL}; or runs' directories.")],
    layers: Layers = None,
    as_json: AsJson = False,
) -> None:
    """Show a run's config and norms, list a directory, or compare runs."""
    if checkpoint[1:]:
        _print([history.report(x, layers or ()) for x in checkpoint], as_json, history.show_several)
    elif files.is_directory(checkpoint[0]):
        _print(history.report(checkpoint[0]), as_json, history.show)
    else:
        with files.open_source(checkpoint[0], layers or ()) as source:
            _print(inspecting.report(source), as_json, inspecting.show)


@app.command()
def verify(
    checkpoint: Annotated[list[str], Argument(help=f"{_MODEL}; or a run's directory.")],
    layers: Layers = None,
    as_json: AsJson = False,
    exit_code: Annotated[
        bool, Option("--exit-code", help="Exit with 3 if a weight is not finite.")
    ] = False,
) -> None:
    """Check every byte, and say whether the weights are finite."""
    paths = files.expanded(checkpoint)
    if is_single := paths == checkpoint[:1]:
        found = [verifying.report(paths[0], layers or ())]
    else:
        found = verifying.reports(paths, layers or ())
    if as_json:
        print_json(found[0] if is_single else found)
    else:
        for file in found:
            verifying.show(file)
    if not all(file["ok"] for file in found):
        raise typer.Exit(1)
    if exit_code and any(file["nonfinite"] for file in found):
        raise typer.Exit(3)


@app.command()
def diff(
    a: Saved,
    b: Saved,
    layers: Layers = None,
    as_json: AsJson = False,
    exit_code: Annotated[bool, Option("--exit-code", help="Exit with 3 if they differ.")] = False,
) -> None:
    """Compare two runs, parameter by parameter."""
    with files.open_source(a, layers or ()) as first, files.open_source(b, layers or ()) as second:
        found = diffing.report(first, second)
    _print(found, as_json, diffing.show)
    if exit_code and not found["identical"]:
        raise typer.Exit(3)


@app.command()
def convert(
    source: Annotated[str, Argument(metavar="IN", help=f"{_MODEL}; or a run's directory.")],
    target: Annotated[
        str, Argument(metavar="OUT", help="A name ending in .ckpt, .zip or .safetensors.")
    ],
    config: Annotated[str | None, Option(help="The config to train with from here on.")] = None,
    steps: Annotated[
        int | None, Option(min=1, max=2**53, help='The run\'s length, for a config with "auto".')
    ] = None,
    average: Average = False,
    best: Annotated[
        bool, Option("--best", help="Take a directory's best file, not its latest.")
    ] = False,
    dtype: Annotated[
        Dtype | None, Option(case_sensitive=False, help="Convert the weights to this.")
    ] = None,
    layers: Layers = None,
    force: Force = False,
    settings: Settings = None,
    drop: Dropped = None,
) -> None:
    """Change a model file's format or config."""
    suffix = converting.checked_suffix(target, force, average)
    given = (
        None if config is None else files.changed(files.open_config(config, layers or ()), settings)
    )
    if given is not None and steps:
        given = given.for_steps(steps)
    elif steps:
        raise ConfigError('--steps fills in the "auto" of a --config, and there is none.')
    if not is_filled(given):
        raise ConfigError(f'{config} has a length of "auto". Say how long the run is with --steps.')
    if (file := files.chosen(source, best)) != source:
        say("reading", file)
    if average and files.kind_of(file) is Kind.SAFETENSORS:
        raise ConfigError(
            f"{file} holds one set of weights, so leave --average out. "
            "If a Trainer saved them under attach, they are the average already."
        )
    for_weights = suffix == ".safetensors" and given is None and not settings
    optimizer = files.open_optimizer(file, layers or (), given, drop or (), for_weights)
    optimizer = converting.under(
        given or files.changed(optimizer.config, settings), optimizer, drop or ()
    )
    converting.write(optimizer, target, suffix, average, drop or (), dtype and dtype.value)


@app.command()
def average(
    sources: Annotated[
        list[str], Argument(metavar="IN...", help="Files that convert takes, or directories.")
    ],
    output: Annotated[
        str, Option("--output", "-o", help="A name ending in .ckpt, .zip or .safetensors.")
    ],
    last: Annotated[int | None, Option(min=1, help="Take only this many of the latest.")] = None,
    average: Average = False,
    layers: Layers = None,
    force: Force = False,
    drop: Dropped = None,
) -> None:
    """Average the weights of several checkpoints."""
    suffix = converting.checked_suffix(output, force, average)
    paths = files.expanded(sources)
    if last and len(sources) == 1 and all(STORE_NAME.fullmatch(locate(x).name) for x in paths):
        paths = paths[-last:]  # in the order of the saves, which also holds after a rollback
    elif last:
        paths = converting.latest(paths, last, layers or ())
    if last:
        say("averaging", ", ".join(paths))
    if suffix != ".safetensors" and Kind.SAFETENSORS in map(files.kind_of, paths):
        raise ConfigError(
            "a safetensors file has no run to go on with, so the output must be one too."
        )
    converting.write(
        converting.averaged(paths, layers or (), suffix == ".safetensors"),
        output,
        suffix,
        average,
        drop or (),
    )


@app.command()
def plot(
    config: Annotated[
        list[str], Argument(help="Configs or files that have one; or runs' directories.")
    ],
    output: Annotated[
        str, Option("--output", "-o", help="A .png, .svg or .pdf file.")
    ] = "learning-rates.png",
    steps: Annotated[
        int | None,
        Option(min=1, max=2**53, help="Iterations to show; by default the schedules' length."),
    ] = None,
    steps_per_epoch: Annotated[int, Option(min=1, help="For schedules by epoch.")] = 100,
    model: Model = None,
    layers: Layers = None,
    log: Annotated[bool, Option("--log", help="Use a logarithmic axis.")] = False,
    settings: Settings = None,
) -> None:
    """Draw the rates of configs, or the history of runs."""
    if not (directories := [*filter(files.is_directory, config)]):
        curves: dict[str, Any] = {}
        for path in config:
            parsed = files.changed(files.open_config(path, layers or ()), settings)
            parsed = plotting.filled(parsed, steps, steps_per_epoch)
            layout = None if model is None else checking.layout_of(parsed, model, layers or ())
            prefix = f"{path}: " * (len(config) > 1)
            curves |= {prefix + x: y for x, y in plotting.curves(parsed, layout).items()}
        plotting.plot(curves, output, steps, steps_per_epoch, log)
    elif steps or model or settings:
        raise ConfigError(
            f"--steps, --model and --set are for a config, but {directories[0]} is a directory."
        )
    elif config[1:]:
        plotting_history.plot_several(
            [history.report(x, layers or ()) for x in config], output, log
        )
    else:
        plotting_history.plot(history.report(config[0]), output, log)
    say(f"wrote {output}")


class Root(StrEnum):
    """The kinds of config that have a schema."""

    TRAINING = "training"
    UPDATER = "updater"
    SCHEDULE = "schedule"


@app.command()
def schema(of: Annotated[Root, Argument(help="Which kind of config.")] = Root.TRAINING) -> None:
    """Print the JSON Schema of a config."""
    print_json(json_schema(of))
