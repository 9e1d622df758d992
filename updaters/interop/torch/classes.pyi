# Written by `make surface`.
from typing import Any, TypedDict, Unpack

from updaters.interop.torch.optimizer import Optimizer
from updaters.interop.torch.names import ModelLike

class _Further(TypedDict, total=False):
    fused: Any
    groups: Any
    regularization: Any
    clip: Any
    plateau: Any
    accumulate: Any
    ema: Any
    on_nonfinite: Any
    skip_spikes: Any
    state_dtype: Any
    master_weights: Any
    model: Any
    roles: Any
    gradients: Any
    sharded: Any
    group: Any
    on_config_change: Any

class SGD(Optimizer):
    """torch's SGD. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, momentum: Any = 0, dampening: Any = 0, weight_decay: Any = 0, nesterov: Any = False, *, maximize: Any = False, foreach: Any = None, differentiable: Any = False, **further: Unpack[_Further]) -> None: ...

class Adam(Optimizer):
    """torch's Adam. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, betas: Any = (0.9, 0.999), eps: Any = 1e-08, weight_decay: Any = 0, amsgrad: Any = False, *, foreach: Any = None, maximize: Any = False, capturable: Any = False, differentiable: Any = False, decoupled_weight_decay: Any = False, **further: Unpack[_Further]) -> None: ...

class AdamW(Optimizer):
    """torch's AdamW. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, betas: Any = (0.9, 0.999), eps: Any = 1e-08, weight_decay: Any = 0.01, amsgrad: Any = False, *, maximize: Any = False, foreach: Any = None, capturable: Any = False, differentiable: Any = False, cautious: Any = False, **further: Unpack[_Further]) -> None: ...

class NAdam(Optimizer):
    """torch's NAdam. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.002, betas: Any = (0.9, 0.999), eps: Any = 1e-08, weight_decay: Any = 0, momentum_decay: Any = 0.004, decoupled_weight_decay: Any = False, *, foreach: Any = None, maximize: Any = False, capturable: Any = False, differentiable: Any = False, **further: Unpack[_Further]) -> None: ...

class RAdam(Optimizer):
    """torch's RAdam. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, betas: Any = (0.9, 0.999), eps: Any = 1e-08, weight_decay: Any = 0, decoupled_weight_decay: Any = False, *, foreach: Any = None, maximize: Any = False, capturable: Any = False, differentiable: Any = False, **further: Unpack[_Further]) -> None: ...

class Adamax(Optimizer):
    """torch's Adamax. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.002, betas: Any = (0.9, 0.999), eps: Any = 1e-08, weight_decay: Any = 0, foreach: Any = None, *, maximize: Any = False, differentiable: Any = False, capturable: Any = False, **further: Unpack[_Further]) -> None: ...

class Adagrad(Optimizer):
    """torch's Adagrad. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.01, lr_decay: Any = 0, weight_decay: Any = 0, initial_accumulator_value: Any = 0, eps: Any = 1e-10, foreach: Any = None, *, maximize: Any = False, differentiable: Any = False, **further: Unpack[_Further]) -> None: ...

class Adadelta(Optimizer):
    """torch's Adadelta. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 1.0, rho: Any = 0.9, eps: Any = 1e-06, weight_decay: Any = 0, foreach: Any = None, *, capturable: Any = False, maximize: Any = False, differentiable: Any = False, **further: Unpack[_Further]) -> None: ...

class RMSprop(Optimizer):
    """torch's RMSprop. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.01, alpha: Any = 0.99, eps: Any = 1e-08, weight_decay: Any = 0, momentum: Any = 0, centered: Any = False, capturable: Any = False, foreach: Any = None, maximize: Any = False, differentiable: Any = False, **further: Unpack[_Further]) -> None: ...

class Adafactor(Optimizer):
    """torch's Adafactor. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.01, beta2_decay: Any = -0.8, eps: Any = (None, 0.001), d: Any = 1.0, weight_decay: Any = 0.0, *, foreach: Any = None, maximize: Any = False, **further: Unpack[_Further]) -> None: ...

class Muon(Optimizer):
    """torch's Muon. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, weight_decay: Any = 0.1, momentum: Any = 0.95, nesterov: Any = True, ns_coefficients: Any = (3.4445, -4.775, 2.0315), eps: Any = 1e-07, ns_steps: Any = 5, adjust_lr_fn: Any = None, *, foreach: Any = None, matrices: Any = 'flatten', split: Any = None, ns_dtype: Any = 'auto', **further: Unpack[_Further]) -> None: ...

class OptaxAdagrad(Optimizer):
    """The rule `updaters.OptaxAdagrad`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, eps: Any = 1e-07, *, maximize: Any = False, foreach: Any = None, initial_accumulator: Any = 0.1, **further: Unpack[_Further]) -> None: ...

class RowWiseAdagrad(Optimizer):
    """The rule `updaters.RowWiseAdagrad`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.01, eps: Any = 1e-10, *, maximize: Any = False, foreach: Any = None, initial_accumulator: Any = 0.0, **further: Unpack[_Further]) -> None: ...

class AdaBelief(Optimizer):
    """The rule `updaters.AdaBelief`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, betas: Any = (0.9, 0.999), eps: Any = 1e-14, *, maximize: Any = False, foreach: Any = None, **further: Unpack[_Further]) -> None: ...

class Adan(Optimizer):
    """The rule `updaters.Adan`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, betas: Any = (0.98, 0.92), eps: Any = 1e-08, weight_decay: Any = 0.0, *, maximize: Any = False, foreach: Any = None, beta3: Any = 0.99, epsilon_root: Any = 1e-08, **further: Unpack[_Further]) -> None: ...

class AdEMAMix(Optimizer):
    """The rule `updaters.AdEMAMix`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, betas: Any = (0.9, 0.999), eps: Any = 1e-08, weight_decay: Any = 0.0, *, maximize: Any = False, foreach: Any = None, beta3: Any = 0.9999, alpha: Any = 5.0, epsilon_root: Any = 0.0, **further: Unpack[_Further]) -> None: ...

class Lamb(Optimizer):
    """The rule `updaters.Lamb`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, betas: Any = (0.9, 0.999), eps: Any = 1e-06, weight_decay: Any = 0.0, *, maximize: Any = False, foreach: Any = None, epsilon_root: Any = 0.0, **further: Unpack[_Further]) -> None: ...

class Lars(Optimizer):
    """The rule `updaters.Lars`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 1.0, momentum: Any = 0.9, eps: Any = 0.0, weight_decay: Any = 0.0, *, maximize: Any = False, foreach: Any = None, nesterov: Any = False, trust_coefficient: Any = 0.001, **further: Unpack[_Further]) -> None: ...

class Lion(Optimizer):
    """The rule `updaters.Lion`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.0001, betas: Any = (0.9, 0.99), weight_decay: Any = 0.001, *, maximize: Any = False, foreach: Any = None, **further: Unpack[_Further]) -> None: ...

class NorMuon(Optimizer):
    """The rule `updaters.NorMuon`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, momentum: Any = 0.95, eps: Any = 1e-07, weight_decay: Any = 0.1, *, maximize: Any = False, foreach: Any = None, nesterov: Any = True, ns_steps: Any = 5, ns_coefficients: Any = (3.4445, -4.775, 2.0315), adjust_learning_rate: Any = 'original', matrices: Any = 'flatten', split: Any = None, ns_dtype: Any = 'auto', beta2: Any = 0.95, **further: Unpack[_Further]) -> None: ...

class Prodigy(Optimizer):
    """The rule `updaters.Prodigy`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 1.0, betas: Any = (0.9, 0.999), eps: Any = 1e-08, weight_decay: Any = 0.0, *, maximize: Any = False, foreach: Any = None, initial_estimate: Any = 1e-06, bias_correction: Any = False, safeguard_warmup: Any = False, **further: Unpack[_Further]) -> None: ...

class AdagradDA(Optimizer):
    """The rule `updaters.AdagradDA`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.1, *, maximize: Any = False, foreach: Any = None, l1: Any = 0.0, l2: Any = 0.0, initial_accumulator: Any = 0.1, **further: Unpack[_Further]) -> None: ...

class Ftrl(Optimizer):
    """The rule `updaters.Ftrl`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.1, *, maximize: Any = False, foreach: Any = None, l1: Any = 0.0, l2: Any = 0.0, initial_accumulator: Any = 0.1, learning_rate_power: Any = -0.5, l2_shrinkage: Any = 0.0, beta: Any = 0.0, **further: Unpack[_Further]) -> None: ...

class ProximalAdagrad(Optimizer):
    """The rule `updaters.ProximalAdagrad`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.1, *, maximize: Any = False, foreach: Any = None, l1: Any = 0.0, l2: Any = 0.0, initial_accumulator: Any = 0.1, **further: Unpack[_Further]) -> None: ...

class OptaxRMSprop(Optimizer):
    """The rule `updaters.OptaxRMSprop`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, momentum: Any = 0.0, eps: Any = 1e-08, *, maximize: Any = False, foreach: Any = None, decay: Any = 0.9, epsilon_in_root: Any = True, initial_accumulator: Any = 0.0, nesterov: Any = False, centered: Any = False, **further: Unpack[_Further]) -> None: ...

class ScheduleFreeAdamW(Optimizer):
    """The rule `updaters.ScheduleFreeAdamW`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.0025, betas: Any = (0.9, 0.999), eps: Any = 1e-08, weight_decay: Any = 0.0, *, maximize: Any = False, foreach: Any = None, warmup_steps: Any = 0, weight_lr_power: Any = 2.0, **further: Unpack[_Further]) -> None: ...

class Nesterovs(Optimizer):
    """The rule `updaters.Nesterovs`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.1, momentum: Any = 0.9, *, maximize: Any = False, foreach: Any = None, **further: Unpack[_Further]) -> None: ...

class SOAP(Optimizer):
    """The rule `updaters.SOAP`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.003, betas: Any = (0.95, 0.95), eps: Any = 1e-08, weight_decay: Any = 0.01, *, maximize: Any = False, foreach: Any = None, precondition_every: Any = 10, max_precondition_size: Any = 10000, **further: Unpack[_Further]) -> None: ...

class StableAdamW(Optimizer):
    """The rule `updaters.StableAdamW`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, betas: Any = (0.9, 0.99), eps: Any = 1e-06, weight_decay: Any = 0.01, *, maximize: Any = False, foreach: Any = None, **further: Unpack[_Further]) -> None: ...

class Yogi(Optimizer):
    """The rule `updaters.Yogi`. A config's fields are further keywords."""
    def __init__(self, params: ModelLike, lr: Any = 0.001, betas: Any = (0.9, 0.999), eps: Any = 0.001, *, maximize: Any = False, foreach: Any = None, **further: Unpack[_Further]) -> None: ...

__all__ = ['AdEMAMix', 'AdaBelief', 'Adadelta', 'Adafactor', 'Adagrad', 'AdagradDA', 'Adam', 'AdamW', 'Adamax', 'Adan', 'Ftrl', 'Lamb', 'Lars', 'Lion', 'Muon', 'NAdam', 'Nesterovs', 'NorMuon', 'OptaxAdagrad', 'OptaxRMSprop', 'Prodigy', 'ProximalAdagrad', 'RAdam', 'RMSprop', 'RowWiseAdagrad', 'SGD', 'SOAP', 'ScheduleFreeAdamW', 'StableAdamW', 'Yogi']
