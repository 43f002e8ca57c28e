"""`SpatialParallel`, the wrapper itself. `calls` does the work of each call.

Training frameworks must take it both for a `DataParallel` and for the module inside. So it shares
the module's tables of parameters and children, and most methods here pass a call on to the module.
Pickles name this file, so it must keep its path.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from typing import Any, Self

import jax
import torch
from torch import nn

from jaxseg._utils import environment
from jaxseg.converters import nested
from jaxseg.converters.checks import reference
from jaxseg.converters.parallel import parts, torch_private
from jaxseg.converters.parallel.calls import CallHandler
from jaxseg.converters.parallel.devices import Devices
from jaxseg.converters.parallel.plan import plan_call
from jaxseg.engine.memory import parse_memory
from jaxseg.engine.plan import Plan
from jaxseg.errors import JaxsegError
from jaxseg.sharding.mesh import Layout, default_layout, devices_of

environment.share_process_with_pytorch()

Gpu = int | str | torch.device


class SpatialParallel(nn.DataParallel):
    """Splits each image or volume over the devices, where `nn.DataParallel` splits the batch.

    The parameters and buffers are the module's own, under their own names, so the rest of a
    training loop stays as it is. The module's own code runs on every call.

    >>> import torch, jaxseg
    >>> model = jaxseg.SpatialParallel(torch.nn.Conv2d(3, 2, 3, padding=1))
    >>> model(torch.rand(1, 3, 48, 64)).mean().backward()
    >>> model.module.weight.grad.shape
    torch.Size([2, 3, 3, 3])

    Args:
        module: Works on `(batch, channels, *spatial)`, in 2-D or 3-D.
        mesh: A mesh, or a list of devices to split by batch and then by space. Default: the mesh
            that is set on first use, or else all devices.
        output_device: Where the outputs go. Default: where PyTorch would have left them.
        dim: The batch's axis, which must be 0.
        device_ids: The devices by number, as `DataParallel` takes them, in place of `mesh`.
        memory: The most that each device may hold, such as "4GiB". Activations are recomputed as
            far as that takes, and then both passes run in tiles, with the same gradient.
        precision: "float32", "tf32", "bfloat16" or "float16", for the ops outside any
            `torch.autocast` block. Default: as PyTorch's own TF32 settings say.
    """

    module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        mesh: Layout | Sequence[Gpu] | None = None,
        output_device: Gpu | None = None,
        dim: int = 0,
        *,
        device_ids: Sequence[Gpu] | None = None,
        memory: str | int | None = None,
        precision: str | None = None,
    ) -> None:
        nn.Module.__init__(self)  # That of `DataParallel` would move the module.
        if dim != 0:
            raise JaxsegError(f"SpatialParallel needs the batch on axis 0, not dim={dim}.")
        if mesh is not None and device_ids is not None:
            raise JaxsegError("Give SpatialParallel either a mesh or device_ids, not both.")
        if memory is not None:
            parse_memory(memory)
        layout = _layout(device_ids if mesh is None else mesh)
        handler = CallHandler(Devices(layout, memory, precision))
        vars(self).update(_handler=handler, output_device=output_device, dim=dim)
        self._wrap(module)

    def _wrap(self, module: nn.Module) -> None:
        """Make this the wrapped module."""
        if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
            raise JaxsegError(
                f"SpatialParallel takes a torch.nn.Module in Python, not {type(module).__name__}. "
                "For a fastai Learner, wrap learn.model. Convert TorchScript with from_torch."
            )
        # This bypasses `nn.Module`, which would make it a child and put "module." before every
        # name.
        vars(self)["module"] = parts.unwrapped(module)
        torch_private.share_members(self, self.module)
        self._take_signature()

    def _take_signature(self) -> None:
        """Show the module's signature on `forward`.

        Hugging Face's `Trainer` finds the dataset's columns and the labels in the class's
        `forward`.
        """
        if self._public_class() is SpatialParallel:
            signed = _with_signature_of(type(reference.unwrap(self.module)).forward)
            object.__setattr__(self, "__class__", signed)

    def _public_class(self) -> type:
        """The wrapper's class, apart from any subclass that `_take_signature` made."""
        return SpatialParallel if "_is_signed" in vars(type(self)) else type(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = reference.unwrap(self.module)
        return self._on_output_device(self._handler.call(module, module, args, kwargs))

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """How a call with these arguments would run. The module is left as it is."""
        return plan_call(self._handler.devices, reference.unwrap(self.module), args, kwargs)

    @property
    def device_ids(self) -> list[int]:  # type: ignore[override]
        return [
            device.id for device in devices_of(self._handler.devices.layout or default_layout())
        ]

    @property
    def training(self) -> bool:
        return self.module.training

    @training.setter
    def training(self, mode: bool) -> None:
        if "module" in vars(self):
            self.module.training = mode

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.module.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """Apply to the module. `to`, `cuda` and `double` call this."""
        self.module._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load into the module. What `nn.DataParallel` saved, with "module.", is taken too."""
        state_dict = _with_metadata(state_dict)
        self._drop_prefix(state_dict, "")
        return self.module.load_state_dict(state_dict, *args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Load into the module. A module that holds the wrapper calls this."""
        self._drop_prefix(state_dict, prefix)
        self.module._load_from_state_dict(state_dict, prefix, *args)

    def _drop_prefix(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Remove `DataParallel`'s "module." from the keys, unless the module has such a child."""
        if "module" in dict(self.module.named_children()):
            return
        for key in [key for key in state_dict if key.startswith(f"{prefix}module.")]:
            state_dict[key.replace(f"{prefix}module.", prefix, 1)] = state_dict.pop(key)

    # The module does the saving and loading, so it gets their hooks.

    def register_state_dict_pre_hook(self, hook: Any) -> Any:
        return self.module.register_state_dict_pre_hook(hook)

    def register_state_dict_post_hook(self, hook: Any) -> Any:
        return self.module.register_state_dict_post_hook(hook)

    def _register_state_dict_hook(self, hook: Any) -> Any:
        return self.module._register_state_dict_hook(hook)

    def _register_load_state_dict_pre_hook(self, hook: Any, with_module: bool = False) -> Any:
        return self.module._register_load_state_dict_pre_hook(hook, with_module)

    def _on_output_device(self, result: Any) -> Any:
        device = self.output_device
        if device is None or (not torch.cuda.is_available() and str(device) != "cpu"):
            return result
        return nested.mapped(result, lambda _, y: y.to(device) if torch.is_tensor(y) else y)

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return parts.through(self._handler, getattr(self.module, name))

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute, on the module if the module has it."""
        if name == "module":
            self._wrap(value)
        elif name == "forward" or "module" not in vars(self):
            vars(self)[name] = value
        elif name not in vars(self) and hasattr(self.module, name):
            setattr(self.module, name, parts.unwrapped(value))
        else:
            super().__setattr__(name, parts.unwrapped(value))

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            del vars(self)[name]
        else:
            delattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        """Index the module, which is how fastai finds its groups of parameters."""
        return parts.through(self._handler, self.module[key])  # type: ignore[index]

    def __repr__(self) -> str:
        return f"SpatialParallel({self.module!r})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (self._public_class(),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        """The state for a pickle. It leaves the mesh out, since devices belong to one process."""
        state = super().__getstate__()
        devices = state.pop("_handler").devices
        return state | {"_options": {"memory": devices.memory, "precision": devices.precision}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        handler = CallHandler(Devices(None, **state.pop("_options")))
        super().__setstate__(state | {"_handler": handler})
        self._take_signature()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the module. Programs depend on no module, so the copy shares them."""
        other = object.__new__(type(self))
        memo[id(self)] = other
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        vars(other)["_handler"] = CallHandler(self._handler.devices)
        return other


@cache
def _with_signature_of(module_forward: Callable[..., Any]) -> type:
    """A subclass that differs only in what `inspect.signature` says of its `forward`."""

    @wraps(module_forward, updated=())
    def forward(self: SpatialParallel, *args: Any, **kwargs: Any) -> Any:
        return SpatialParallel.forward(self, *args, **kwargs)

    members = {"forward": forward, "_is_signed": True, "__module__": __name__}
    return type("SpatialParallel", (SpatialParallel,), members)


def _for_functional_call(module: Any) -> Any:
    """What `torch.func.functional_call` gets in place of a wrapper, which it would refuse."""
    if not isinstance(module, SpatialParallel):
        return module
    return parts.ModuleProxy(module._handler, module.module, call=module)


torch_private.intercept_functional_calls(_for_functional_call)


def _layout(devices: Layout | Sequence[Gpu] | None) -> Layout | None:
    """JAX's devices, where PyTorch's are named."""
    if not isinstance(devices, Sequence) or not any(isinstance(device, Gpu) for device in devices):
        return devices
    numbers = [
        device if isinstance(device, int) else torch.device(device).index or 0 for device in devices
    ]
    available = jax.local_devices()
    if missing := [number for number in numbers if not 0 <= number < len(available)]:
        raise JaxsegError(f"There is no device {missing[0]}: JAX sees {len(available)} of them.")
    return [available[number] for number in numbers]


def _with_metadata(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that may be changed, with the versions that PyTorch keeps in an attribute."""
    return copy.copy(state_dict) if isinstance(state_dict, OrderedDict) else dict(state_dict)
