"""Finding the line of a user's model that something happened at."""

import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import sympy
import torch

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LIBRARIES = (torch.__file__, np.__file__, sympy.__file__, __file__)
_NOT_THE_MODEL = tuple(Path(str(file)).parent for file in _LIBRARIES)


@cache
def is_models(file: str) -> bool:
    """Whether a file may hold a model's own code: it is not PyTorch's, Python's or jaxseg's."""
    path = Path(file)
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in file
    return not is_pythons and not any(map(path.is_relative_to, _NOT_THE_MODEL))


def named(file: str, line: int | str) -> str:
    """A line as messages give it, such as "models/unet.py:42"."""
    return f"{'/'.join(Path(file).parts[-2:])}:{line}"


def of_trace(trace: str, only_models: bool = False) -> str:
    """The innermost line of a printed stack that is the model's, or else PyTorch's."""
    frames = [f for f in _FRAME.findall(trace) if Path(__file__).parent not in Path(f[0]).parents]
    models_frames = [frame for frame in frames if is_models(frame[0])]
    candidates = models_frames if models_frames or only_models else frames
    return named(*candidates[-1]) if candidates else ""


def of_error(error: BaseException, only_models: bool = False) -> str:
    """The model's line that an error came from."""
    return of_trace("".join(traceback.format_tb(error.__traceback__)[1:]), only_models)


def models_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame of the model's own code, among those that capture has called."""
    while frame is not None and not is_models(frame.f_code.co_filename):
        if frame.f_code.co_name == "capture_at":
            return None
        frame = frame.f_back
    return frame


def of_frame(frame: FrameType | None) -> str:
    """The model's innermost line on the stack at `frame`, or "" if it has none there."""
    innermost = models_frame(frame)
    return named(innermost.f_code.co_filename, innermost.f_lineno) if innermost else ""


def of_function(function: Any) -> str:
    """Where a function begins."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return named(code.co_filename, code.co_firstlineno) if code else ""


@contextmanager
def changing(snapshot: Callable[[], Any]) -> Iterator[list[str]]:
    """Gives a list that fills with the model's lines at which `snapshot()` changes."""
    lines: list[str] = []
    before = snapshot()
    previous_line = ""

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal before, previous_line
        if not is_models(frame.f_code.co_filename):
            return None
        if (now := snapshot()) != before and previous_line:
            lines.append(previous_line)
        before = now
        # After a return, the rest of the caller's line runs.
        previous_line = of_frame(frame.f_back if event == "return" else frame)
        return trace

    earlier_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(earlier_trace)
