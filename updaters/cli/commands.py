"""The commands and their flags."""

from collections.abc import Callable
from contextlib import closing
from enum import StrEnum
from pathlib import PurePath
from typing import Annotated, Any

import typer
from typer import Argument, Option

from updaters.checkpoint import health
from updaters.checkpoint.places import locate
from updaters.cli import checking, diffing, inspecting, plotting
from updaters.cli.files import kind_of, open_config, open_optimizer, open_source
from updaters.cli.output import print_json, say, size_text
from updaters.config.schema import json_schema
from updaters.errors import ConfigError, listed, warn
from updaters.interop import dl4j
from updaters.training.evaluation import has_average
from updaters.training.run import run_of

app = typer.Typer(
    help="Check optimizer configs, and look inside checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Config = Annotated[str, Argument(help="A JSON, TOML or YAML config.")]
Saved = Annotated[str, Argument(help="A checkpoint or a DL4J zip.")]
Model = Annotated[str | None, Option(help="A checkpoint, DL4J zip or safetensors file to match.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Layers = Annotated[
    list[str] | None,
    Option("--layer", metavar="TYPE=KNOWN_TYPE", help="What a custom DL4J layer is laid out like."),
]


def _print(found: dict[str, Any], as_json: bool, show: Callable[[dict[str, Any]], None]) -> None:
    (print_json if as_json else show)(found)


@app.command()
def check(
    config: Config,
    model: Model = None,
    layers: Layers = None,
    as_json: AsJson = False,
) -> None:
    """Validate a config; with a model, show its groups and memory."""
    parsed = open_config(config)
    if model is not None:
        _print(checking.report(parsed, model, layers or ()), as_json, checking.show)
    elif as_json:
        print_json(parsed)
    else:
        say(f"{config} is valid: {parsed.updater.type}, groups: {len(parsed.groups)}")


@app.command()
def inspect(checkpoint: Saved, layers: Layers = None, as_json: AsJson = False) -> None:
    """Show the config, counters, rates and any non-finite values."""
    with open_source(checkpoint, layers or ()) as source:
        _print(inspecting.report(source), as_json, inspecting.show)


@app.command()
def verify(checkpoint: Saved, layers: Layers = None, as_json: AsJson = False) -> None:
    """Check every byte against its checksum, and that the weights are finite."""
    with open_source(checkpoint, layers or ()) as source:
        size = sum(file.size for file in source.files)
        if not size:  # a zip
            with closing(locate(checkpoint).open()) as reader:
                size = reader.size
        found = {"file": source.name, "ok": True, "bytes": size, "iteration": source.run.iteration}
        found["nonfinite"] = names = health.scanned(source)
    verdict = f"{checkpoint} is whole: {size_text(size)}, iteration {found['iteration']}"
    verdict += f", but has non-finite weights in {listed(names)}" if names else ", finite weights"
    _print(found, as_json, lambda _: say(verdict))


@app.command()
def diff(
    a: Saved,
    b: Saved,
    layers: Layers = None,
    as_json: AsJson = False,
    exit_code: Annotated[bool, Option("--exit-code", help="Exit with 3 if they differ.")] = False,
) -> None:
    """Compare two runs, parameter by parameter."""
    with open_source(a, layers or ()) as first, open_source(b, layers or ()) as second:
        found = diffing.report(first, second)
    _print(found, as_json, diffing.show)
    if exit_code and not found["identical"]:
        raise typer.Exit(3)


@app.command()
def convert(
    source: Annotated[
        str, Argument(metavar="IN", help="A checkpoint, DL4J zip or safetensors file.")
    ],
    target: Annotated[
        str, Argument(metavar="OUT", help="A name ending in .ckpt, .zip or .safetensors.")
    ],
    config: Annotated[
        str | None, Option(help="The config to train a safetensors file with.")
    ] = None,
    average: Annotated[bool, Option("--average", help="Export the averaged weights.")] = False,
    layers: Layers = None,
    force: Annotated[bool, Option("--force", help="Replace OUT if it exists.")] = False,
) -> None:
    """Convert between checkpoints, DL4J zips and safetensors."""
    suffix = PurePath(target).suffix.lower()
    if suffix not in (".ckpt", ".zip", ".safetensors"):
        raise ConfigError(f"{target}: expected a name that ends in .ckpt, .zip or .safetensors.")
    if locate(target).kind() and not force:
        raise ConfigError(f"{target} exists. Choose another name, or pass --force.")
    if average and suffix != ".safetensors":
        raise ConfigError("--average exports weights alone, so OUT must end in .safetensors.")
    if config is not None and kind_of(source) != "safetensors":
        raise ConfigError(f"--config is for safetensors files; {source} has a config of its own.")
    optimizer = open_optimizer(
        source, layers or (), None if config is None else open_config(config)
    )
    if suffix == ".zip":
        dl4j.save(optimizer, target)
    elif suffix == ".safetensors":
        from updaters.interop import safetensors

        safetensors.save(optimizer, target, average=average)
        if not average and has_average(run_of(optimizer)):
            warn(f"{target} has the training weights. For the ones to evaluate, pass --average.")
    else:
        optimizer.save(target)
    say(f"wrote {target}")


@app.command()
def plot(
    config: Config,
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
) -> None:
    """Draw each group's learning rate over time."""
    parsed = open_config(config)
    catalog = None if model is None else checking.catalog_of(parsed, model, layers or ())[0]
    plotting.plot(parsed, output, steps, steps_per_epoch, catalog, log)
    say(f"wrote {output}")


class Root(StrEnum):
    TRAINING = "training"
    UPDATER = "updater"
    SCHEDULE = "schedule"


@app.command()
def schema(of: Annotated[Root, Argument(help="Which kind of config.")] = Root.TRAINING) -> None:
    """Print the JSON Schema of a config."""
    print_json(json_schema(of))
