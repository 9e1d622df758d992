"""The parameters of each DL4J layer type, in the order in which they are stored."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from updaters.errors import CheckpointError

Json: TypeAlias = dict[str, Any]

# DL4J applies these to a layer's gradient as one array. A vertex offers none, and so is skipped.
_WHOLE_LAYER_CLIPS = ("RenormalizeL2PerLayer", "ClipL2PerLayer", "ClipElementWiseAbsoluteValue")


class Role(Enum):
    """What a parameter is to DL4J, which decides its updater and its regularization."""

    WEIGHT = auto()
    BIAS = auto()
    PLAIN = auto()  # the layer's updater, and no regularization
    CENTRE = auto()  # NoOp
    STATISTIC = auto()  # NoOp, and not divided by the batch size


class Entry(NamedTuple):
    """One parameter of a layer type: its key, shape and memory order, and how DL4J trains it."""

    key: str
    shape: tuple[int, ...]
    order: str = "c"
    role: Role = Role.WEIGHT
    pretrain: bool = False
    ignored_clips: tuple[str, ...] = ()


def type_and_fields(node: Json) -> tuple[str, Json]:
    """A JSON object's type and fields. Before 1.0.0-beta3, the type is the one key of an outer object."""
    if "@class" in node:
        return node["@class"].rpartition(".")[2].rpartition("$")[2], node
    ((name, fields),) = node.items()
    return _OLD_NAMES.get(name, name), fields


def _matrix(key: str, rows: int, columns: int) -> Entry:
    return Entry(key, (rows, columns), "f")


def _bias(layer: Json, default: bool = True) -> list[Entry]:
    return [Entry("b", (layer["nout"],), role=Role.BIAS)] if layer.get("hasBias", default) else []


def _gain(layer: Json) -> list[Entry]:
    return [Entry("g", (layer["nout"],))] if layer.get("hasLayerNorm") else []


def _dense(layer: Json, has_bias: bool = True) -> list[Entry]:
    return [_matrix("W", layer["nin"], layer["nout"]), *_bias(layer, has_bias), *_gain(layer)]


def _convolution(
    *shapes: tuple[str, Callable[..., tuple[int, ...]]],
) -> Callable[[Json], list[Entry]]:
    """A convolution's entry in `TABLE`.

    Each shape is a function of the inputs, outputs, kernel size and depth multiplier.
    """

    def entries(layer: Json) -> list[Entry]:
        sizes = layer["nin"], layer["nout"], layer["kernelSize"], layer.get("depthMultiplier")
        return [*_bias(layer), *(Entry(key, shape(*sizes)) for key, shape in shapes)]

    return entries


def _lstm(layer: Json, peepholes: int = 0, suffix: str = "") -> list[Entry]:
    inputs, gates = layer["nin"], 4 * layer["nout"]
    return [
        _matrix(f"W{suffix}", inputs, gates),
        _matrix(f"RW{suffix}", layer["nout"], gates + peepholes),
        Entry(f"b{suffix}", (gates,), role=Role.BIAS),
    ]


def _simple_rnn(layer: Json) -> list[Entry]:
    weights, *rest = _dense(layer)
    return [weights, _matrix("RW", layer["nout"], layer["nout"]), *rest]


def _batch_norm(layer: Json) -> list[Entry]:
    learned = [] if layer.get("lockGammaBeta") else ["gamma", "beta"]
    statistics = ["mean", "log10stdev" if layer["uses_log10stdev"] else "var"]
    roles = dict.fromkeys(learned, Role.PLAIN) | dict.fromkeys(statistics, Role.STATISTIC)
    return [Entry(key, (layer["nout"],), role=role) for key, role in roles.items()]


def _prelu(layer: Json) -> list[Entry]:
    shared = layer.get("sharedAxes") or ()
    shape = tuple(1 if axis in shared else size for axis, size in enumerate(layer["inputShape"], 1))
    return [Entry("W", shape, "f")]


def _distribution_size(distribution: Json, inputs: int) -> int:
    name, fields = type_and_fields(distribution)
    name = name.removesuffix("ReconstructionDistribution")
    if name == "Composite":
        parts = fields["reconstructionDistributions"], fields["distributionSizes"]
        return sum(_distribution_size(*part) for part in zip(*parts, strict=True))
    per_input = {
        "Gaussian": 2,
        "Bernoulli": 1,
        "Exponential": 1,
        "LossFunctionWrapper": 1,
        "LossWrapper": 1,
    }
    return per_input[name] * inputs


def _variational_autoencoder(layer: Json) -> list[Entry]:
    encoder = [layer["nin"], *layer["encoderLayerSizes"]]
    decoder = [layer["nout"], *layer["decoderLayerSizes"]]
    trained = {f"e{i}": sizes for i, sizes in enumerate(pairwise(encoder))}
    trained["pZXMean"] = encoder[-1], layer["nout"]
    pretrained = {"pZXLogStd2": trained["pZXMean"]}
    pretrained |= {f"d{i}": sizes for i, sizes in enumerate(pairwise(decoder))}
    pretrained["pXZ"] = decoder[-1], _distribution_size(layer["outputDistribution"], layer["nin"])
    return [
        entry._replace(key=prefix + entry.key, pretrain=prefix in pretrained)
        for prefix, (inputs, outputs) in (trained | pretrained).items()
        for entry in _dense({"nin": inputs, "nout": outputs})
    ]


def _same_diff(layer: Json) -> list[Entry]:
    """The parameters of a SameDiff layer, which lists their shapes in the order that DL4J stores them."""
    is_vertex = "vertexParams" in layer
    field = "vertexParams" if is_vertex else "layerParams"
    if (listed := layer.get(field)) is None:
        raise CheckpointError(
            f"it has no {field}, where DL4J's own class lists its shapes. Give them in storage "
            "order with layers=, or say there which type it is laid out like."
        )
    entries = [
        Entry(key, tuple(shape), role=role, ignored_clips=_WHOLE_LAYER_CLIPS if is_vertex else ())
        for group, role in (("weightParams", Role.WEIGHT), ("biasParams", Role.BIAS))
        for key, shape in listed[group].items()
    ]
    # DL4J refuses these too. The length of the flat vector puts no bound on their other sizes.
    if any(0 in entry.shape for entry in entries):
        raise CheckpointError(f"its {field} has a shape with a size of 0.")
    return entries


TABLE: dict[str, Callable[[Json], list[Entry]]] = {
    **dict.fromkeys(["DenseLayer", "OutputLayer", "RnnOutputLayer", "EmbeddingLayer"], _dense),
    "EmbeddingSequenceLayer": lambda layer: _dense(layer, has_bias=False),
    **dict.fromkeys(
        [
            "ConvolutionLayer",
            "Convolution2D",
            "Convolution1DLayer",
            "Convolution1D",
            "Convolution3D",
        ],
        _convolution(("W", lambda i, o, k, d: (o, i, *k))),
    ),
    "Deconvolution2D": _convolution(("W", lambda i, o, k, d: (i, o, *k))),
    "Deconvolution3D": _convolution(("W", lambda i, o, k, d: (*k, o, i))),
    "DepthwiseConvolution2D": _convolution(("W", lambda i, o, k, d: (*k, i, d))),
    "SeparableConvolution2D": _convolution(
        ("W", lambda i, o, k, d: (d, i, *k)), ("pW", lambda i, o, k, d: (o, i * d, 1, 1))
    ),
    "BatchNormalization": _batch_norm,
    "LSTM": _lstm,
    "GravesLSTM": lambda layer: _lstm(layer, 3),
    "GravesBidirectionalLSTM": lambda layer: _lstm(layer, 3, "F") + _lstm(layer, 3, "B"),
    "SimpleRnn": _simple_rnn,
    "AutoEncoder": lambda layer: [
        *_dense(layer),
        Entry("vb", (layer["nin"],), role=Role.PLAIN, pretrain=True),
    ],
    "VariationalAutoencoder": _variational_autoencoder,
    "PReLULayer": _prelu,
    "CenterLossOutputLayer": lambda layer: [
        *_dense(layer),
        Entry("cL", (layer["nout"], layer["nin"]), role=Role.CENTRE),
    ],
    "ElementWiseMultiplicationLayer": lambda layer: [
        Entry("W", (layer["nin"],)),
        Entry("b", (layer["nin"],), role=Role.BIAS),
    ],
    **dict.fromkeys(
        [
            "SelfAttentionLayer",
            "LearnedSelfAttentionLayer",
            "RecurrentAttentionLayer",
            "AttentionVertex",
            "LocallyConnected1D",
            "LocallyConnected2D",
            "PrimaryCapsules",
            "CapsuleLayer",
        ],
        _same_diff,
    ),
}
WITHOUT_PARAMETERS = {
    "ActivationLayer", "DropoutLayer", "LossLayer", "CnnLossLayer", "Cnn3DLossLayer",
    "RnnLossLayer", "Yolo2OutputLayer", "SubsamplingLayer", "Subsampling1DLayer",
    "Subsampling3DLayer", "Pooling1D", "Pooling2D", "GlobalPoolingLayer",
    "LocalResponseNormalization", "ZeroPaddingLayer", "ZeroPadding1DLayer", "ZeroPadding3DLayer",
    "Cropping1D", "Cropping2D", "Cropping3D", "Upsampling1D", "Upsampling2D", "Upsampling3D",
    "SpaceToBatchLayer", "SpaceToDepthLayer", "RepeatVector", "MaskLayer",
    "CapsuleStrengthLayer", "IdentityLayer",
    "MergeVertex", "SubsetVertex", "ElementWiseVertex", "L2Vertex", "L2NormalizeVertex",
    "PreprocessorVertex", "ReshapeVertex", "ScaleVertex", "ShiftVertex", "StackVertex",
    "UnstackVertex", "PoolHelperVertex", "LastTimeStepVertex", "DuplicateToTimeSeriesVertex",
    "ReverseTimeSeriesVertex",
}  # fmt: skip
# The field in which each wrapper holds its layer.
WRAPPERS = {
    "FrozenLayer": "layer",
    "Bidirectional": "fwd",
    **dict.fromkeys(
        ["FrozenLayerWithBackprop", "LastTimeStep", "MaskZeroLayer", "TimeDistributed"],
        "underlying",
    ),
}
# These store the bias first, but DL4J's updater takes it to be last.
WALKED_BIAS_LAST = ("DepthwiseConvolution2D", "SeparableConvolution2D")
_OLD_NAMES = {
    "dense": "DenseLayer", "output": "OutputLayer", "rnnoutput": "RnnOutputLayer",
    "embedding": "EmbeddingLayer", "convolution": "ConvolutionLayer",
    "convolution1d": "Convolution1DLayer", "batchNormalization": "BatchNormalization",
    "gravesLSTM": "GravesLSTM", "gravesBidirectionalLSTM": "GravesBidirectionalLSTM",
    "autoEncoder": "AutoEncoder", "ElementWiseMult": "ElementWiseMultiplicationLayer",
    "activation": "ActivationLayer", "dropout": "DropoutLayer", "loss": "LossLayer",
    "subsampling": "SubsamplingLayer", "subsampling1d": "Subsampling1DLayer",
    "GlobalPooling": "GlobalPoolingLayer", "zeroPadding": "ZeroPaddingLayer",
    "localResponseNormalization": "LocalResponseNormalization",
    "zeroPadding1d": "ZeroPadding1DLayer",
}  # fmt: skip


def supplied_entries(shapes: Mapping[str, Any]) -> list[Entry]:
    """A layer's parameters from the caller's `layers=`. Each is a shape, or a (shape, order) pair."""
    entries = []
    for key, given in shapes.items():
        has_order = given and isinstance(given[-1], str)
        shape, order = given if has_order else (given, "f" if len(given) == 2 else "c")
        entries.append(Entry(key, tuple(shape), order, Role.BIAS if key == "b" else Role.WEIGHT))
    return entries
