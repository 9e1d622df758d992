"""Optimizers as data: JSON configs, flat state, fused kernels and exact resume."""

from updaters.config.clipping import (
    AdaptiveClip,
    Clip,
    ClipElementWiseAbsoluteValue,
    ClipL2PerLayer,
    ClipL2PerParamType,
    GlobalNorm,
    RenormalizeL2PerLayer,
    RenormalizeL2PerParamType,
)
from updaters.config.constraints import Constraint, MaxNorm, MinMaxNorm, NonNegative, UnitNorm
from updaters.config.dl4j_schedules import (
    Cycle,
    Exponential,
    Fixed,
    Inverse,
    Map,
    Poly,
    Ramp,
    Sigmoid,
    Step,
)
from updaters.config.group import Group
from updaters.config.plateau import Plateau, ReduceLROnPlateau
from updaters.config.registry import register
from updaters.config.regularization import L1, L2, Regularization, WeightDecay
from updaters.config.schedule import LearningRate, Schedule, Scheduled
from updaters.config.schedules import (
    CosineRestarts,
    Linear,
    OneCycle,
    Polynomial,
    Sequence,
    WarmupCosine,
    WarmupStableDecay,
)
from updaters.config.slots import Mean, MeanSquare, Sum
from updaters.config.training import Ema, SkipSpikes, TrainingConfig
from updaters.config.updater import FROM_WEIGHTS, TensorRule, UpdaterConfig, sum_over_parameters
from updaters.errors import (
    CheckpointError,
    ConfigError,
    DamagedCheckpointError,
    GradientError,
    LayoutError,
    MissingExtraError,
    UpdatersError,
    UpdatersWarning,
)
from updaters.process import get_num_threads, set_num_threads
from updaters.rules.adadelta import AdaDelta, TorchAdadelta
from updaters.rules.adafactor import Adafactor
from updaters.rules.adagrad import AdaGrad, OptaxAdagrad, RowWiseAdagrad, TorchAdagrad
from updaters.rules.adam import AdaBelief, Adam, AdamW, AMSGrad
from updaters.rules.adamax import AdaMax, TorchAdamax
from updaters.rules.adan import Adan
from updaters.rules.ademamix import AdEMAMix
from updaters.rules.layerwise import Lamb, Lars
from updaters.rules.lion import Lion
from updaters.rules.muon import Muon
from updaters.rules.nadam import Nadam, RAdam, TorchNAdam
from updaters.rules.normuon import NorMuon
from updaters.rules.prodigy import Prodigy
from updaters.rules.proximal import AdagradDA, Ftrl, ProximalAdagrad
from updaters.rules.rmsprop import OptaxRMSprop, RmsProp, TorchRMSprop
from updaters.rules.schedule_free import ScheduleFreeAdamW
from updaters.rules.sgd import Momentum, Nesterovs, NoOp, Sgd
from updaters.rules.soap import SOAP
from updaters.rules.stable_adamw import StableAdamW
from updaters.rules.yogi import Yogi
from updaters.standalone.legacy_adagrad import LegacyAdaGrad
from updaters.standalone.sgd import apply_sgd
from updaters.standalone.updater import GradientUpdater
from updaters.state.layout import Layout
from updaters.step.sparse import SparseRows
from updaters.training.checkpoints import Checkpoints
from updaters.training.optimizer import Optimizer, load
from updaters.training.rebuild import RebuildReport
from updaters.training.step import StepReport

__version__ = "0.2.0"

__all__ = [
    "FROM_WEIGHTS",
    "L1",
    "L2",
    "SOAP",
    "AMSGrad",
    "AdEMAMix",
    "AdaBelief",
    "AdaDelta",
    "AdaGrad",
    "AdaMax",
    "Adafactor",
    "AdagradDA",
    "Adam",
    "AdamW",
    "Adan",
    "AdaptiveClip",
    "CheckpointError",
    "Checkpoints",
    "Clip",
    "ClipElementWiseAbsoluteValue",
    "ClipL2PerLayer",
    "ClipL2PerParamType",
    "ConfigError",
    "Constraint",
    "CosineRestarts",
    "Cycle",
    "DamagedCheckpointError",
    "Ema",
    "Exponential",
    "Fixed",
    "Ftrl",
    "GlobalNorm",
    "GradientError",
    "GradientUpdater",
    "Group",
    "Inverse",
    "Lamb",
    "Lars",
    "Layout",
    "LayoutError",
    "LearningRate",
    "LegacyAdaGrad",
    "Linear",
    "Lion",
    "Map",
    "MaxNorm",
    "Mean",
    "MeanSquare",
    "MinMaxNorm",
    "MissingExtraError",
    "Momentum",
    "Muon",
    "Nadam",
    "Nesterovs",
    "NoOp",
    "NonNegative",
    "NorMuon",
    "OneCycle",
    "OptaxAdagrad",
    "OptaxRMSprop",
    "Optimizer",
    "Plateau",
    "Poly",
    "Polynomial",
    "Prodigy",
    "ProximalAdagrad",
    "RAdam",
    "Ramp",
    "RebuildReport",
    "ReduceLROnPlateau",
    "Regularization",
    "RenormalizeL2PerLayer",
    "RenormalizeL2PerParamType",
    "RmsProp",
    "RowWiseAdagrad",
    "Schedule",
    "ScheduleFreeAdamW",
    "Scheduled",
    "Sequence",
    "Sgd",
    "Sigmoid",
    "SkipSpikes",
    "SparseRows",
    "StableAdamW",
    "Step",
    "StepReport",
    "Sum",
    "TensorRule",
    "TorchAdadelta",
    "TorchAdagrad",
    "TorchAdamax",
    "TorchNAdam",
    "TorchRMSprop",
    "TrainingConfig",
    "UnitNorm",
    "UpdaterConfig",
    "UpdatersError",
    "UpdatersWarning",
    "WarmupCosine",
    "WarmupStableDecay",
    "WeightDecay",
    "Yogi",
    "apply_sgd",
    "get_num_threads",
    "load",
    "register",
    "set_num_threads",
    "sum_over_parameters",
]
