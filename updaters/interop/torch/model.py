"""A torch model whose parameters are views of our flat buffer."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch.nn.parallel import DistributedDataParallel

from updaters.arrays import Array, Geometry
from updaters.errors import LayoutError
from updaters.interop.torch.tensors import as_array, as_gradient, as_tensor
from updaters.step.gradients import Gradients
from updaters.training.optimizer import Optimizer

ModelLike: TypeAlias = (
    torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]
)


class Model:
    def __init__(self, model: ModelLike) -> None:
        given: Any = model
        # Without their wrappers' prefixes, names are the same however the model is run.
        while hasattr(given, "_orig_mod") or isinstance(given, DistributedDataParallel):
            given = given._orig_mod if hasattr(given, "_orig_mod") else given.module  # noqa: SLF001
        self.module = given if isinstance(given, torch.nn.Module) else None
        if self.module is not None:
            given = self.module.named_parameters(remove_duplicate=False)
        pairs = list(given.items() if isinstance(given, Mapping) else given)
        if not all(
            isinstance(pair, tuple) and isinstance(pair[-1], torch.Tensor) for pair in pairs
        ):
            raise LayoutError(
                "state is kept by name, so the first argument is the model itself: not "
                "model.parameters(), nor the config."
            )
        self.parameters: dict[str, torch.Tensor] = dict(pairs)
        self.names: dict[torch.Tensor, str] = {}
        """The first name of each distinct tensor."""
        for name, parameter in self.parameters.items():
            self.names.setdefault(parameter, name)

    def arrays(self) -> dict[str, Array]:
        arrays = {
            tensor: as_array(tensor, f"parameter {name!r}") for tensor, name in self.names.items()
        }
        return {name: arrays[parameter] for name, parameter in self.parameters.items()}

    def move_onto(self, optimizer: Optimizer) -> None:
        for parameter, name in self.names.items():
            view, array = as_tensor(optimizer.params[name]), as_array(parameter, name)
            # Along an axis of length 1, the stride still tells torch the memory format.
            dense = array.size and Geometry.of(array).describes(array)
            parameter.data = view.as_strided(parameter.shape, parameter.stride()) if dense else view
        self._homes = [
            (name, parameter, parameter.data_ptr()) for parameter, name in self.names.items()
        ]
        self._link()
        # Two tensors over one memory have two gradients, which only the path by name adds up.
        self._in_place = len(self.names) == len(optimizer.layout)
        self._expected = [
            (p, p.shape, p.stride(), p.dtype)
            for p in map(self.parameters.__getitem__, optimizer.layout)
        ]

    def check_in_place(self) -> None:
        for name, parameter, home in self._homes:
            if parameter.data_ptr() != home:
                raise LayoutError(
                    f"parameter {name!r} has been moved off the optimizer's buffer, so steps would "
                    "not reach it. .to(), .half(), assigning .data and a second updaters optimizer "
                    "all do that. Make the optimizer afterwards, and set values with copy_()."
                )

        if any(holder.get(key) is not held for holder, key, held in self._links):
            self._check_replaced()

    def _check_replaced(self) -> None:
        """A module or a parameter of the model is no longer the one that it was."""
        for name, parameter in self.current().items():
            if self.parameters.get(name, parameter) is not parameter:
                raise LayoutError(
                    f"the model's parameter {name!r} has been replaced, so it is off the optimizer's "
                    "buffer. load_state_dict(assign=True) does that. Use optimizer.rebuild(model)."
                )
        self._link()

    def _link(self) -> None:
        """Note what each module holds, which is far quicker to check than named_parameters."""
        modules = self.module.modules() if self.module is not None else ()
        holders: list[Any] = [
            x
            for module in modules
            for x in (module._parameters, module._modules)  # noqa: SLF001
        ]
        self._links = [(holder, key, held) for holder in holders for key, held in holder.items()]

    def current(self) -> dict[str, torch.Tensor]:
        """The model's parameters as they are now."""
        if self.module is None:
            return self.parameters
        return dict(self.module.named_parameters(remove_duplicate=False))

    def located_gradients(self) -> Gradients | None:
        """Where autograd left the gradients, if all of them can be read just as they lie."""
        if not self._in_place:
            return None
        gradients: list[torch.Tensor | None] = []
        for parameter, shape, strides, dtype in self._expected:
            g = parameter.grad
            if g is None:
                gradients.append(None)
            elif (
                g.layout is torch.strided
                and g.stride() == strides
                and g.shape == shape
                and g.dtype is dtype
                and g.is_cpu
            ):
                gradients.append(g)
            else:
                return None
        return Gradients(gradients)

    def named_gradients(self) -> dict[str, Any]:
        return {
            name: as_gradient(p.grad, name) for p, name in self.names.items() if p.grad is not None
        }

    def buffers(self) -> dict[str, torch.Tensor]:
        """Those that the model's own state_dict holds, such as batch norm statistics."""
        if self.module is None:
            return {}
        persistent = self.module.state_dict(keep_vars=True)
        return {
            name: x
            for name, x in self.module.named_buffers(remove_duplicate=False)
            if name in persistent
        }
