"""The wrapper itself, which looks to PyTorch's tools as the module that it wraps."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from jaxseg import environment
from jaxseg.converters import torch_private
from jaxseg.converters.parallel.engine import Engine
from jaxseg.errors import JaxsegError
from jaxseg.ops.numerics import resolve_precision
from jaxseg.runtime.budget import parse_memory
from jaxseg.sharding.mesh import Layout

environment.share_process_with_pytorch()


class SpatialParallel(nn.Module):
    """Splits each image or volume over the devices, where `nn.DataParallel` splits the batch.

    The parameters and buffers are the module's own, under their own names, so the rest of a
    training loop stays as it is. The module is captured and checked on first use.

    >>> import torch, jaxseg
    >>> model = jaxseg.SpatialParallel(torch.nn.Conv2d(3, 2, 3, padding=1))
    >>> model(torch.rand(1, 3, 48, 64)).mean().backward()
    >>> model.module.weight.grad.shape
    torch.Size([2, 3, 3, 3])

    Args:
        module: One of its inputs is `(batch, channels, *spatial)`, in 2-D or 3-D.
        mesh: A mesh, or a list of JAX's devices to split by batch and then by space. Default: the
            mesh that is set on first use, or else all devices.
        memory: The most that each device may hold, such as "4GiB". Activations are recomputed as
            far as that takes, and then both passes run in tiles, with the same gradient.
        precision: "float32", "tf32", "bfloat16" or "float16". `torch.autocast` overrides it.
    """

    module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        mesh: Layout | None = None,
        *,
        memory: str | int | None = None,
        precision: str = "float32",
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
            raise JaxsegError(
                f"SpatialParallel takes a torch.nn.Module in Python, not {type(module).__name__}. "
                "For a fastai Learner, wrap learn.model. Convert TorchScript with from_torch."
            )
        if isinstance(mesh, list | tuple) and any(isinstance(d, int | torch.device) for d in mesh):
            raise JaxsegError("Name the devices as JAX does, such as jax.devices()[:2].")
        resolve_precision(precision)
        if memory is not None:
            parse_memory(memory)
        self.training = module.training
        torch_private.share_members(self, module)
        # Past `nn.Module`, which would make it a child and put "module." before every name.
        vars(self).update(module=module, _engine=Engine(module, mesh, memory, precision))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._engine(args, kwargs)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.module.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.module.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        """What `to`, `cuda` and `double` call."""
        self.module._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """It also takes what `nn.DataParallel` saved."""
        theirs = [key for key in state_dict if key.startswith(f"{prefix}module.")]
        if not any(key.startswith("module.") for key in self.module.state_dict()):
            for key in theirs:
                state_dict[key.replace(f"{prefix}module.", prefix, 1)] = state_dict.pop(key)
        self.module._load_from_state_dict(state_dict, prefix, *args)

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting that the module has is the module's."""
        if "module" in vars(self) and name not in vars(self) and hasattr(self.module, name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Any:
        """fastai finds its groups of parameters so."""
        return self.module[key]  # type: ignore[index]

    def __repr__(self) -> str:
        return f"SpatialParallel({self.module!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Devices belong to one process, so a pickle leaves the mesh out."""
        engine = self._engine
        rebuild = partial(type(self), memory=engine.memory, precision=engine.precision)
        return rebuild, (self.module,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__reduce__()[0](copy.deepcopy(self.module, memo), self._engine.layout)
