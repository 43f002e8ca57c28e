"""A call through the wrapper, from the model's Python to its outputs.

The model's code runs on every call. The `Recorder` lets work on weights run in PyTorch, and writes
all that is done to activations on a `Segment`'s tape. When the call returns, the steps that its
outputs depend on make a `Listing`, and the listing is what the engine compiles.
"""

import copy
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from jaxseg.converters import nested
from jaxseg.converters.parallel import functions, swin, torch_private
from jaxseg.converters.parallel.activation import Activation, this_thread
from jaxseg.converters.parallel.backward import BackwardPass
from jaxseg.converters.parallel.devices import Devices
from jaxseg.converters.parallel.listing import Request
from jaxseg.converters.parallel.recorder import Recorder
from jaxseg.converters.parallel.run import Run
from jaxseg.converters.parallel.segment import Segment
from jaxseg.converters.parallel.transfer import Pack
from jaxseg.converters.parallel.usage import Usage
from jaxseg.converters.torch_private import buffer_table
from jaxseg.errors import JaxsegError, notice

# The latest segments are not freed. That would compute activations that the user's variables still
# hold, and that the next calls usually replace unread.
_RECENT = 2


class CallHandler:
    """Runs one wrapper's calls, and has what it keeps between them.

    None of that describes the module, so none of it can go stale.

    Attributes:
        devices: The mesh, the budget and the compiled programs.
        usage: Which activations were read after earlier calls, though they were not returned.
        last_packs: The latest call's copies of the weights, for the next to reuse if unchanged.
    """

    def __init__(self, devices: Devices) -> None:
        self.devices = devices
        self.usage = Usage()
        self.last_packs: Sequence[Pack] = ()
        self._segments: list[weakref.ref[Segment]] = []
        self._noticed: set[tuple[str, str]] = set()
        self._process: int | None = None

    @torch.compiler.disable
    def call(
        self,
        module: torch.nn.Module,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Record and run `function`, which is `module` or one of its methods."""
        if this_thread.recorder is not None:
            # This is inside another wrapper's call, whose recording takes it in.
            return function(*args, **kwargs)
        self._refuse_a_fork()
        self._free_old_segments()
        recorder, result, image = self.record(module, function, args, kwargs)
        outputs = [y for y in nested.tensors(result).values() if isinstance(y, Activation)]
        segment = recorder.segment
        buffers = _recorded_buffers(module)
        wanted = [*outputs, *(table[name] for table, name in buffers)]
        # Those from before a cut belong to an earlier segment, and have been computed already.
        wanted = [y for y in wanted if y.record.segment is segment]
        # The program is compiled and run here.
        segment.close(wanted)
        for table, name in buffers:
            table[name] = table[name].in_pytorch(is_late=False)
        # An output that the model has used itself stays an activation, so that a hook on it, or
        # `autograd.grad`, sees all of its gradient.
        used_inside = set(map(id, segment.used_inside(wanted)))

        def returned(_: str, y: Any) -> Any:
            if type(y) is not Activation:
                return y
            tensor = _in_class_of(image, y.in_pytorch(is_late=False))
            if id(y) not in used_inside:
                return tensor
            y.record.tensor = tensor
            y.prepare_for_later_use()
            return y

        return nested.mapped(result, returned) if outputs else result

    def record(
        self,
        module: torch.nn.Module,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> tuple[Recorder, Any, torch.Tensor | None]:
        """Run the model's code. Gives its recorder, its result, and the image among its inputs."""
        if torch_private.is_transformed():
            raise JaxsegError(
                "SpatialParallel cannot run under torch.func's grad, vmap or jvp, or with "
                "forward-mode derivatives. Use backward or torch.autograd.grad."
            )
        # These patch PyTorch's classes for good, but act only on a thread that is recording.
        functions.intercept()
        swin.intercept(module)
        tensors = list(nested.tensors((args, kwargs)).values())
        images = _spatial_inputs(tensors)
        first = next(iter([*images, *tensors]), None)
        home = torch.device("cpu") if first is None else first.device
        recorder = Recorder(self.new_segment(home))
        for image in images:
            recorder.dispatcher.note_image(image)
        recorder.segment.tape.image_shape = images[0].shape if images else None
        try:
            with recorder.recording():
                result = function(*args, **kwargs)
        except BaseException as error:
            # A model may leave early by raising an exception class of its own, and its writes to
            # buffers must then still happen. A real error is raised at once, with nothing run.
            is_early_exit = not type(error).__module__.startswith(("builtins", "torch", "jax"))
            recorder.segment.close(writes=is_early_exit)
            raise
        return recorder, result, images[0] if images else None

    # A segment or its recorder calls the next four methods.

    def new_segment(self, home: torch.device) -> Segment:
        """Start a segment, for a call whose image is on the device `home`."""
        segment = Segment(self, home)
        self._segments.append(weakref.ref(segment))
        return segment

    def prepare(self, segment: Segment, request: Request) -> Run:
        """Find or compile the program for a request."""
        return Run(self.devices, segment.tape, segment.snapshots, request)

    @torch.compiler.disable
    def backward(
        self, segment: Segment, cotangents: dict[int, torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        """Run a segment's backward pass. The gradients, in and out, are by step."""
        return BackwardPass(segment, cotangents).gradients()

    def notice_whole(self, what: str, line: str) -> None:
        """Tell the user, once for each line, of an op that runs whole in PyTorch."""
        if (what, line) not in self._noticed:
            self._noticed.add((what, line))
            notice(
                f"SpatialParallel cannot split {what}, at {line}. It runs whole in PyTorch, which "
                "then holds the activations that are alive there."
            )

    def _refuse_a_fork(self) -> None:
        self._process = self._process or os.getpid()
        if self._process != os.getpid():
            raise JaxsegError(
                "SpatialParallel cannot run in a forked process, such as a DataLoader's worker. "
                "Call it in the main process, or give the dataset the unwrapped model."
            )

    def _free_old_segments(self) -> None:
        for reference in self._segments[:-_RECENT]:
            segment = reference()
            if segment is None or (not segment.is_open and segment.try_to_release()):
                with suppress(ValueError):  # Another thread may have come first.
                    self._segments.remove(reference)


def _spatial_inputs(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The inputs to split: images or volumes, floats and the largest first, then their labels."""
    tensors = [x for x in tensors if not isinstance(x, torch.nn.Parameter | Activation)]
    tensors = [x for x in tensors if x.layout == torch.strided and x.numel()]
    images = [x for x in tensors if x.dim() in (4, 5)]
    images.sort(key=lambda x: (not x.is_floating_point(), -x.shape[2:].numel()))
    if not images:
        return []
    label_shape = (len(images[0]), *images[0].shape[2:])
    return images + [x for x in tensors if x.shape == label_shape]


def _recorded_buffers(module: torch.nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where the call has assigned an activation to a buffer, which must be an ordinary tensor."""
    return [
        (table, name)
        for table in map(buffer_table, module.modules())
        for name, buffer in table.items()
        if type(buffer) is Activation
    ]


def _in_class_of(image: torch.Tensor | None, y: torch.Tensor) -> torch.Tensor:
    """`y` in the image's subclass, with its attributes, as fastai's and MONAI's ops give it."""
    if image is None or type(image) is torch.Tensor:
        return y
    y = y.as_subclass(type(image))
    vars(y).update({name: copy.copy(value) for name, value in vars(image).items()})
    return y
