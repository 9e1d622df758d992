"""Reads configuration.json into parameters, each with its shape and its settings."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from updaters.arrays import Geometry, as_shape
from updaters.config.clipping import Clip, ClipElementWiseAbsoluteValue
from updaters.config.fields import to_whole_number
from updaters.config.regularization import Regularization
from updaters.config.settings import Settings
from updaters.config.updater import UpdaterConfig
from updaters.errors import CheckpointError, UpdatersError, brief
from updaters.interop.dl4j import constraints, layers, legacy
from updaters.interop.dl4j.graph import vertex_order
from updaters.interop.dl4j.layers import Entry, Json, Role
from updaters.rules.sgd import NoOp

_MAX_WRAPPERS = 8


@dataclass
class Parameter:
    """One parameter of a DL4J network, with the settings that its layer gives it."""

    name: str
    geometry: Geometry
    role: Role
    pretrain: bool
    settings: Settings
    block_key: object
    """Neighbours with equal keys share an updater block."""


@dataclass
class Layer:
    """A DL4J layer that has parameters, without its wrappers."""

    name: str
    fields: list[Json]
    """Where its settings stand in the JSON: twice for a bidirectional layer."""
    bias_last: bool
    frozen: bool
    has_no_gradient: bool
    """Whether it is frozen "with backprop". It then still decays, but is not constrained."""
    directions: int
    """How many letters Bidirectional wrappers have put before each parameter's key."""
    parameters: list[Parameter] = field(default_factory=list)


class Network:
    """A DL4J network's layers and parameters. `json` is brought into the 1.0 form as it is read.

    `lacking` lists the features that we cannot train with, as parts for `drop=`. `notes` are warnings.
    """

    def __init__(self, text: str | bytes, custom: Mapping[str, Any], source: str) -> None:
        self.layers: list[Layer] = []
        self.notes: list[str] = []
        self.lacking: list[tuple[str, str]] = []
        self.has_blocks = True
        self._custom, self._where = custom, "the network"
        try:
            self.json: Json = json.loads(text)
            self.iteration = to_whole_number(
                self.json.get("iterationCount", 0), "iterationCount", 0
            )
            self.epoch = to_whole_number(self.json.get("epochCount", 0), "epochCount", 0)
            overall = self.json.get("defaultConfiguration") or self.json["confs"][0]
            self._divides = overall.get("miniBatch", True)
            for name, conf, frozen in self._confs():
                self._where = f"layer {name!r}"
                self._add(name, conf, frozen)
        except UpdatersError as error:
            raise CheckpointError(f"{source}: {self._where}: {error}") from None
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise CheckpointError(
                f"{source}: configuration.json is not as DL4J writes it, in {self._where}: {error!r}."
            ) from None
        self.parameters = {p.name: p for layer in self.layers for p in layer.parameters}
        if len(self.parameters) < sum(len(layer.parameters) for layer in self.layers):
            raise CheckpointError(f"{source}: two of the network's parameters have the same name.")
        if not self.parameters:
            raise CheckpointError(f"{source}: the network has no parameters to train.")

    def _confs(self) -> Iterator[tuple[str, Json, bool]]:
        if "vertices" not in self.json:
            yield from ((str(index), conf, False) for index, conf in enumerate(self.json["confs"]))
            return
        for name in vertex_order(self.json):
            vertex = self.json["vertices"][name]
            kind, fields = layers.type_and_fields(vertex)
            if frozen := kind == "FrozenVertex":
                kind, fields = layers.type_and_fields(vertex := fields["underlying"])
            yield name, fields["layerConf"] if kind == "LayerVertex" else {"layer": vertex}, frozen

    def _add(self, name: str, conf: Json, frozen: bool) -> None:
        kind, fields = layers.type_and_fields(conf["layer"])
        wrappers: list[str] = []
        copies = [fields]
        while kind in layers.WRAPPERS and len(wrappers) < _MAX_WRAPPERS:
            wrappers.append(kind)
            keys = ("fwd", "bwd") if kind == "Bidirectional" else (layers.WRAPPERS[kind],)
            kind = layers.type_and_fields(fields[keys[0]])[0]
            copies = [layers.type_and_fields(x[key])[1] for x in copies for key in keys if key in x]
            fields = copies[0]
        entries = self._entries(name, kind, fields, conf)
        if not entries:
            return
        for _ in range(wrappers.count("Bidirectional")):
            entries = [entry._replace(key=side + entry.key) for side in "fb" for entry in entries]
        frozen = frozen or "FrozenLayer" in wrappers
        self.has_blocks &= not legacy.predates_blocks(fields)
        notes = [
            f"DL4J 1.0 ignores its {key}, and so do we"
            for key in legacy.ignored_settings(fields, conf)
        ]
        for copy in copies:
            legacy.upgrade(copy)
        layer = Layer(
            name, copies, kind in layers.WALKED_BIAS_LAST, frozen,
            "FrozenLayerWithBackprop" in wrappers, wrappers.count("Bidirectional"),
        )  # fmt: skip
        layer.parameters += [self._parameter(layer, entry) for entry in entries]
        self.layers.append(layer)
        if not frozen:
            self.notes += [f"layer {name!r}: {note}" for note in (*notes, *_corrected(layer))]
            self.lacking += [
                (part, f"{what} of layer {name!r}") for part, what in _lacking(layer, conf)
            ]

    def _entries(self, name: str, kind: str, fields: Json, conf: Json) -> list[Entry]:
        given = self._custom.get(name, self._custom.get(kind, kind))
        if isinstance(given, Mapping):
            return layers.supplied_entries(given)
        if given in layers.WITHOUT_PARAMETERS:
            return []
        if given not in layers.TABLE:
            raise CheckpointError(
                f"the layer type {given!r} is unknown. Say which type it is laid out like, with "
                f"layers={{{kind!r}: 'DenseLayer'}} (--layer on the command line), or give its "
                f"shapes in storage order, with layers={{{name!r}: {{'W': (3, 4), 'b': (4,)}}}}."
            )
        keys = conf.get("variables") or ()
        uses_log10stdev = "var" not in keys and (
            "log10stdev" in keys or fields.get("useLogStd", False)
        )
        return layers.TABLE[given]({**fields, "uses_log10stdev": uses_log10stdev})

    def _parameter(self, layer: Layer, entry: Entry) -> Parameter:
        fields, role = layer.fields[0], entry.role
        written: Any = (role is Role.BIAS and fields.get("biasUpdater")) or fields.get(
            legacy.updater_key(fields)
        )
        if layer.frozen or role in (Role.CENTRE, Role.STATISTIC):
            written = NoOp().to_dl4j()
        updater = UpdaterConfig.parse(written)
        penalties = {Role.WEIGHT: fields["regularization"], Role.BIAS: fields["regularizationBias"]}
        clip = None
        if fields.get("gradientNormalization") not in (None, "None", *entry.ignored_clips):
            keys = [key for key in fields if key.startswith("gradientNormalization")]
            clip = Clip.parse({key: fields[key] for key in keys})
        bounds = constraints.read(fields, entry.key[layer.directions :], len(entry.shape))
        settings = Settings(
            updater,
            tuple(map(Regularization.parse, penalties.get(role, ()))),
            ClipElementWiseAbsoluteValue(threshold=0) if layer.has_no_gradient else clip,
            frozen=layer.frozen or entry.pretrain,
            divide_by_batch=self._divides and role is not Role.STATISTIC,
            constraints=() if layer.frozen or layer.has_no_gradient else (*bounds,),
        )
        # DL4J compares the plain numbers too, even where a schedule overrides them.
        numbers = tuple(
            repr(float(written.get(key, "nan"))) for key in ("learningRate", "momentum")
        )
        block_key = updater, numbers, layer.name if entry.pretrain else None
        geometry = Geometry.ordered(as_shape(entry.shape, entry.key), entry.order)
        return Parameter(
            f"{layer.name}.{entry.key}", geometry, role, entry.pretrain, settings, block_key
        )


def _lacking(layer: Layer, conf: Json) -> Iterator[tuple[str, str]]:
    for written in layer.fields[0].get("constraints") or ():
        if not constraints.is_known(written):
            yield "constraints", f"the constraint {brief(written)}"
    for parameter in layer.parameters:
        if parameter.pretrain and parameter.settings.constraints:
            yield "constraints", f"those of {parameter.name!r}, which rests after pretraining,"
    if conf.get("optimizationAlgo") not in (None, "STOCHASTIC_GRADIENT_DESCENT"):
        yield "line_search", f"the {conf['optimizationAlgo']}"
    if conf.get("stepFunction") and "negative" not in json.dumps(conf["stepFunction"]).lower():
        yield "step_function", "the adding stepFunction"


def _corrected(layer: Layer) -> Iterator[str]:
    """Notes on where DL4J would train this layer wrongly, and we do not follow it."""
    if (
        layer.bias_last
        and len({(p.settings.regularization, p.block_key) for p in layer.parameters}) > 1
    ):
        yield (
            "DL4J shifts the regularization and bias updater of a depthwise or separable layer onto "
            "the wrong elements, and we apply them to the parameters that they name"
        )
