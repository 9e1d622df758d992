"""What a user gives as the model, as tensors by names that no wrapper changes."""

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from updaters.errors import LayoutError, brief

ModelLike: TypeAlias = (
    nn.Module
    | Mapping[str, Tensor]
    | Iterable[Tensor]
    | Iterable[tuple[str, Tensor]]
    | Iterable[dict[str, Any]]
)
# Where compile, activation checkpointing and FSDP keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = (DistributedDataParallel, nn.DataParallel)


def same_name(name: str) -> str:
    """A form in which a name is the same whatever wrapped the model."""
    return ".".join(part for part in name.split(".") if part not in (*_WRAPPED, "module"))


def clean_names(module: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, str]:
    """For the module's own name of each parameter or buffer, that name without wrappers."""
    prefixes = {"": ""}
    for path, parent in module.named_modules(remove_duplicate=False):
        prefix = prefixes[path]
        for key in parent._modules:  # noqa: SLF001  # named_children leaves out a repeated one
            wraps = key in _WRAPPED or (key == "module" and isinstance(parent, _PARALLEL))
            prefixes[f"{path}.{key}" if path else key] = prefix if wraps else f"{prefix}{key}."
    names = {}
    for name, _ in tensors:
        path, _, own = name.rpartition(".")
        names[name] = prefixes.get(path, f"{path}.") + own
    return _unless_clashing(names)


def _unless_clashing(names: dict[str, str]) -> dict[str, str]:
    return names if len(set(names.values())) == len(names) else {name: name for name in names}


class Model:
    def __init__(self, model: ModelLike) -> None:
        self.parameters: dict[str, Tensor] = {}
        self.names: dict[Tensor, str] = {}
        """The first name of each distinct tensor."""
        self.aliases: dict[str, str] = {}
        """From the names that wrappers give, which the first release kept."""
        self.process_group: Any = None
        self._links: list[tuple[Mapping[str, Any], str, Any]] = []
        given: Any = model
        while hasattr(given, "_orig_mod") or isinstance(given, DistributedDataParallel):
            if isinstance(given, DistributedDataParallel):
                self.process_group, given = given.process_group, given.module
            else:
                given = given.get_submodule("_orig_mod")
        self.module = given if isinstance(given, nn.Module) else None
        if self.module is not None:
            self.reshard()
            given = self.module.named_parameters(remove_duplicate=False)
        items = _ordered(given.items() if isinstance(given, Mapping) else given)
        if not items:
            raise LayoutError(
                "expected at least one parameter, got none. Was the iterator used up?"
            )
        are_groups = all(isinstance(item, dict) for item in items)
        self.groups = self.take_in(items if are_groups else [{"params": items}])
        """As they were given, with a list of distinct tensors in each."""

    def take_in(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Name the tensors of some param groups that have no name yet."""
        listed = [list(_pairs(group)) for group in groups]
        if self.module is None:
            given = [name for pairs in listed for name, _ in pairs if name is not None]
            parallel = all(name.startswith("module.") for name in given)
            clean = _unless_clashing({name: _stripped(name, parallel) for name in given})
        else:
            own = list(self.module.named_parameters(remove_duplicate=False))
            clean, wanted = clean_names(self.module, own), {x for xs in listed for _, x in xs}
            wanted -= self.names.keys()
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

    def _name(self, tensor: Tensor, given: str, clean: Mapping[str, str]) -> None:
        name = clean.get(given, given)
        if self.parameters.setdefault(name, tensor) is not tensor:
            raise LayoutError(
                f"two parameters are named {name!r}. Give the model itself, or distinct names."
            )
        self.names.setdefault(tensor, name)
        if given != name:
            self.aliases[given] = name

    def replace(self, old: Tensor, new: Tensor) -> None:
        """The new tensor takes over the old one's names."""
        self.parameters = {name: new if x is old else x for name, x in self.parameters.items()}
        self.names = {new if x is old else x: name for x, name in self.names.items()}

    def detached(self, groups: list[dict[str, Any]]) -> "Model":
        """One with these groups that can be pickled, since it knows nothing of the module."""
        model = copy.copy(self)
        model.module, model.process_group, model._links = None, None, []  # noqa: SLF001
        model.parameters, model.names = dict(self.parameters), dict(self.names)
        model.groups = [{"params": list(values["params"])} for values in groups]
        return model

    def reshard(self) -> None:
        """After a forward pass, FSDP2 may leave gathered copies in the model in place of its shards."""
        fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
        for module in self.module.modules() if fsdp and self.module is not None else ():
            if fsdp and isinstance(module, fsdp):
                module.reshard()

    def current(self) -> dict[str, Tensor]:
        """The module's parameters as they are now."""
        if self.module is None:
            return self.parameters
        own = list(self.module.named_parameters(remove_duplicate=False))
        clean = clean_names(self.module, own)
        return {clean[name]: tensor for name, tensor in own}

    def was_changed(self) -> bool:
        """Whether a module holds other things than at the last call. It is far quicker than `current`."""
        if self.module is None or (
            self._links and all(holder.get(key) is held for holder, key, held in self._links)
        ):
            return False
        if all(x in self.names for x in self.module.parameters()):
            holders: list[Any] = [
                x
                for module in self.module.modules()
                for x in (module._parameters, module._modules)  # noqa: SLF001
            ]
            self._links = [(holder, key, x) for holder in holders for key, x in holder.items()]
        return True

    def check_not_replaced(self, names: Iterable[str]) -> None:
        current = self.current()
        for name in names:
            if current.get(name, self.parameters[name]) not in self.names:
                raise LayoutError(
                    f"the model's parameter {name!r} has been replaced, and the optimizer still has "
                    "the old one. load_state_dict(assign=True) does that. Use optimizer.rebuild(model)."
                )


def _stripped(name: str, parallel: bool) -> str:
    parts = [part for part in name.split(".") if part not in _WRAPPED]
    return ".".join(parts[parallel:])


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
