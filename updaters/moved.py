"""Pickles name a class by its module, so the modules of the first release stay importable."""

import sys

from updaters import standalone
from updaters.standalone import legacy_adagrad, updater
from updaters.step import sparse

sys.modules |= {
    "updaters.kernels": standalone,
    "updaters.kernels.sparse": sparse,
    "updaters.kernels.updater": updater,
    "updaters.rules.legacy_adagrad": legacy_adagrad,
}
