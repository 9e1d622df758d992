"""Names the tensors that a user gives as the model, in a way that no wrapper changes."""

import gc
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from updaters.errors import LayoutError, brief
from updaters.interop.torch.arrays import is_dtensor

ModelLike: TypeAlias = (
    nn.Module
    | Mapping[str, Tensor]
    | Iterable[Tensor]
    | Iterable[tuple[str, Tensor]]
    | Iterable[dict[str, Any]]
)
# Where compile, activation checkpointing and FSDP keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_ALWAYS_FROZEN = 1000  # objects, more than Python itself keeps from the collector
_PARALLEL = (DistributedDataParallel, nn.DataParallel)


def plain_name(name: str, is_parallel: Callable[[str], bool] = lambda path: True) -> str:
    """The name without what wrappers add. That includes "module", after a path that `is_parallel`."""
    parts = name.split(".")
    return ".".join(
        part
        for at, part in enumerate(parts)
        if part not in _WRAPPED and not (part == "module" and is_parallel(".".join(parts[:at])))
    )


def clean_names(module: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    """Maps the module's own name for each of these tensors to the name without wrappers' parts."""

    def is_parallel(path: str) -> bool:
        return isinstance(module.get_submodule(path), _PARALLEL)

    return _unless_clashing({name: plain_name(name, is_parallel) for name, _ in tensors})


def _unless_clashing(names: dict[str, str]) -> dict[str, str]:
    return names if len(set(names.values())) == len(names) else {name: name for name in names}


class Model:
    """The tensors that an optimizer was given, with their names.

    If their module is known, it has that module's other parameters too.
    """

    # Pickles of earlier releases lack these.
    is_given_whole = False
    outside: frozenset[Tensor] = frozenset()
    """The module's parameters that are in no param group. They are saved, and never stepped."""
    numbered: Mapping[str, str] = MappingProxyType({})
    """The name of each parameter that would be "0", "1" and so on without the module."""
    given: tuple[Any, ...] = ()
    """All the values in the param groups as the program wrote them."""
    wrapper: weakref.ref[nn.Module] | None = None
    """The DistributedDataParallel around the module."""
    as_torch: dict[str, Any] | None = None
    """The execution flags of an optimizer that shows torch's own keys and no others."""
    _holders: list[Any] | None = None
    _roots: list[weakref.ref[nn.Module]] | None = None

    def __init__(self, params: ModelLike, module: nn.Module | None = None) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.names: dict[Tensor, str] = {}
        """The first name of each distinct tensor."""
        self.aliases: dict[str, str] = {}
        """Maps each name with a wrapper's parts to its plain name. Patterns may use either."""
        self.process_group: Any = None
        given, self.module = self._unwrapped(params), self._unwrapped(module)
        if not isinstance(self.module, nn.Module | None):
            raise LayoutError(f"model: expected a torch.nn.Module, got {brief(module)}.")
        if isinstance(given, nn.Module):
            self.is_given_whole = self.module is None or self.module is given
            self.module = given if self.module is None else self.module
            self.reshard()
            given = given.named_parameters(remove_duplicate=False)
        items = _ordered(given.items() if isinstance(given, Mapping) else given)
        if not items:
            raise LayoutError(
                "expected at least one parameter, got none. Was the iterator used up?"
            )
        groups = items if all(isinstance(item, dict) for item in items) else [{"params": items}]
        self.reshard()
        self.groups = self.take_in(groups, whole_module=True)
        """The param groups as they were given, until `take_groups`."""
        self.note_given(self.groups)
        tensors = dict.fromkeys(x for values in self.groups for x in values["params"])
        if self.module is not None and not self.is_given_whole:
            if self.outside >= set(self.module.parameters()):
                raise LayoutError(
                    "model= holds none of the parameters. Pass the one that they are of."
                )
            self.numbered = {str(number): self.names[x] for number, x in enumerate(tensors)}

    @property
    def came_named(self) -> bool:
        return self.module is None and next(iter(self.parameters)) != "0"

    def show_as_torch(self, flags: dict[str, Any]) -> None:
        self.as_torch = flags

    def note_wrapper(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper, self.process_group = weakref.ref(wrapper), wrapper.process_group

    def _unwrapped(self, given: Any) -> Any:
        while hasattr(given, "_orig_mod") or isinstance(given, DistributedDataParallel):
            if isinstance(given, DistributedDataParallel):
                self.note_wrapper(given)
                given = given.module
            else:
                given = given.get_submodule("_orig_mod")
        return given

    def take_in(
        self, groups: list[dict[str, Any]], whole_module: bool = False
    ) -> list[dict[str, Any]]:
        """Name the new tensors in these param groups, or with `whole_module` all of the module's.

        Returns copies of the groups, each with a list of distinct tensors.
        """
        listed = [list(_pairs(group)) for group in groups]
        in_groups = {x for pairs in listed for _, x in pairs}
        self.outside -= in_groups
        if self.module is None:
            given = [name for pairs in listed for name, _ in pairs if name is not None]
            parallel = all(name.startswith("module.") for name in given)
            clean = _unless_clashing(
                {x: plain_name(x, lambda path: parallel and not path) for x in given}
            )
        elif not whole_module and all(x in self.names for x in in_groups):
            clean = {}
        else:
            own = list(self.module.named_parameters(remove_duplicate=False))
            clean = clean_names(self.module, own)
            wanted = ({x for _, x in own} if whole_module else in_groups).difference(self.names)
            self.outside |= wanted - in_groups
            for path, parameter in own:
                if parameter in wanted:
                    self._name(parameter, path, clean)
        for name, tensor in (pair for pairs in listed for pair in pairs):
            if name is not None and self.module is None:
                self._name(tensor, name, clean)
            elif tensor not in self.names:
                self._name(tensor, str(len(self.names)) if name is None else name, clean)
        return [
            {**group, "params": list(dict.fromkeys(tensor for _, tensor in pairs))}
            for group, pairs in zip(groups, listed, strict=True)
        ]

    def note_given(self, groups: list[dict[str, Any]]) -> None:
        self.given += tuple(x for values in groups for key, x in values.items() if key != "params")

    def _name(self, tensor: Tensor, given: str, clean: Mapping[str, str]) -> None:
        name = clean.get(given, given)
        if self.parameters.setdefault(name, tensor) is not tensor:
            raise LayoutError(
                f"two parameters are named {name!r}. Give the model itself, or distinct names."
            )
        self.names.setdefault(tensor, name)
        if given != name:
            self.aliases[given] = name

    def replace(self, swaps: Mapping[Tensor, Tensor]) -> None:
        """Replace old tensors by new ones, which take over their names."""
        self.parameters = {name: swaps.get(x, x) for name, x in self.parameters.items()}
        self.names = {swaps.get(x, x): name for x, name in self.names.items()}

    def take_groups(self) -> list[dict[str, Any]]:
        groups, self.groups = self.groups, []  # or tensors that are swapped out would stay alive
        return groups

    @contextmanager
    def restored_on_failure(self) -> Iterator[None]:
        known = dict(self.parameters), dict(self.names), dict(self.aliases), self.outside
        try:
            yield
        except BaseException:
            self.parameters, self.names, self.aliases, self.outside = known
            raise

    def rejoin(self, module: nn.Module, original: "Model") -> None:
        """Give a `detached` copy of the `original` the copy of its module."""
        self.module, self.is_given_whole = module, original.is_given_whole

    def detached(self, groups: list[dict[str, Any]]) -> "Model":
        """A copy with these groups that can be pickled, since it knows nothing of the module."""
        model = Model.__new__(Model)
        vars(model).update(
            parameters=dict(self.parameters), names=dict(self.names), aliases=dict(self.aliases),
            outside=self.outside, module=None, process_group=None, as_torch=self.as_torch,
            groups=[{"params": list(values["params"])} for values in groups],
        )  # fmt: skip
        return model

    def reshard(self) -> None:
        """Put the shards back, where FSDP2 has left gathered copies in the model after a forward pass."""
        fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
        if fsdp is None:
            return
        modules: Iterable[Any] = () if self.module is None else self.module.modules()
        if self.module is None and any(map(is_dtensor, self.names)):
            # It is not known which modules are ours, and resharding others does no harm.
            modules = gc.get_objects()
        for module in modules:
            if issubclass(type(module), fsdp):
                module.reshard()

    def current(self) -> dict[str, Tensor]:
        """The module's parameters as they are now."""
        if self.module is None:
            return self.parameters
        own = list(self.module.named_parameters(remove_duplicate=False))
        clean = clean_names(self.module, own)
        return {clean[name]: tensor for name, tensor in own}

    def was_changed(self) -> bool:
        """Whether a parameter or a submodule has changed since `note_contents`. It is a quick check."""
        try:
            return self.module is not None and (not self._holders or self._holders != self._seen)
        except Exception:  # two tensors were compared, so one has been replaced
            return True

    def note_contents(self) -> None:
        """Note what the module holds, for `was_changed`.

        Nothing is noted while a parameter has been replaced, since each step must see that.
        """
        assert self.module is not None
        if all(x in self.names for x in self.module.parameters()):
            modules = list(self.module.modules())
            holders = [
                getattr(x, key, None) for x in modules for key in ("_parameters", "_modules")
            ]
            if None not in holders:  # a scripted module's are no dicts, and never change
                self._holders = [x for x in holders if isinstance(x, dict)] or [{}]
                self._seen = [*map(dict, self._holders)]

    def adopt_newcomers(self, in_groups: set[Tensor]) -> list[Tensor]:
        """Name the parameters that have joined the module. Returns those that are to be stepped."""
        found: dict[Tensor, None] = {}
        for name, tensor in self.current().items():
            if name not in self.parameters and (tensor in found or tensor not in self.names):
                self._name(tensor, name, {})
                found[tensor] = None
        stray = [x for x in found if x not in in_groups]
        if not self.is_given_whole:
            self.outside |= set(stray)
        return stray if self.is_given_whole else []

    def beside_parameters(self) -> list[str]:
        """The names of buffers and other state in the parameters' modules, when no module was given.

        A tensor does not know its module, so this searches all of Python's objects, once.
        """
        if not any(isinstance(x, nn.Parameter) for x in self.names):
            return []
        if self._roots is None:
            self._roots = [*map(weakref.ref, _roots_holding(self.names))]
        roots = [x for reference in self._roots if (x := reference()) is not None]
        # FSDP swaps its parameters, and gc.freeze hides objects.
        if any(map(is_dtensor, self.names)) or (
            not roots and gc.get_freeze_count() > _ALWAYS_FROZEN
        ):
            return ["what it cannot see"]
        wholes = (root.state_dict(keep_vars=True).items() for root in roots)
        ours = set(map(id, self.names))
        return [name for items in wholes for name, x in items if id(x) not in ours]

    def check_not_replaced(self, names: Iterable[str]) -> None:
        current = self.current()
        for name in names:
            if current.get(name, self.parameters[name]) not in self.names:
                raise LayoutError(
                    f"the model's parameter {name!r} has been replaced, and the optimizer still has "
                    "the old one. load_state_dict(assign=True) does that. Use optimizer.rebuild(model)."
                )


def _roots_holding(tensors: Collection[Tensor]) -> Iterator[nn.Module]:
    modules = [
        x for x in gc.get_objects() if issubclass(type(x), nn.Module) and "training" in vars(x)
    ]
    children = {id(child) for module in modules for child in module.children()}
    for module in modules:
        if id(module) not in children and any(x in tensors for x in module.parameters()):
            yield module


def _ordered(given: Any) -> list[Any]:
    if isinstance(given, set | frozenset):
        raise LayoutError(
            "got the parameters as a set, whose order changes between runs. Use a list."
        )
    if isinstance(given, Tensor | str) or not isinstance(given, Iterable):
        raise _not_a_model(given)
    return list(given)


def _pairs(group: Mapping[str, Any]) -> Iterator[tuple[str | None, Tensor]]:
    if not isinstance(group, dict) or "params" not in group:
        raise LayoutError(f'expected a param group, as a dict with "params", got {brief(group)}.')
    items = [group["params"]] if isinstance(group["params"], Tensor) else _ordered(group["params"])
    names = group.get("param_names", ())
    for position, item in enumerate(items):
        match item:
            case torch.Tensor():
                yield names[position] if len(names) == len(items) else None, item
            case (str(name), torch.Tensor() as tensor):
                yield name, tensor
            case _:
                raise _not_a_model(item)


def _not_a_model(given: Any) -> LayoutError:
    return LayoutError(
        "the first argument is the model itself, its parameters or a list of param groups, and the "
        f"second is the config. Among the parameters came {type(given).__name__} {brief(given)}."
    )
