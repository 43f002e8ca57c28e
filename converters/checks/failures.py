"""Saying whose failure it is, when a model cannot be captured or compared.

It may be the model's, jaxseg's, or the machine's, and the user needs other advice for each.
"""

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from jaxseg._utils.formatting import summarise_error
from jaxseg.converters import source_lines
from jaxseg.errors import JaxsegError

# This is the newest PyTorch that the tests have passed on. The `convert` extra stops there.
NEWEST_TESTED = (2, 15)


class OutOfMemory(JaxsegError):
    """The machine ran out of memory, which says nothing about the model."""


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's allocator for the CPU raises a plain RuntimeError.
    is_allocators = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_allocators or isinstance(error, MemoryError | torch.OutOfMemoryError | OutOfMemory)


def stop_if_out_of_memory(error: BaseException) -> None:
    """Raise `OutOfMemory` if that is what an error was.

    Call this before an error is taken as a fact about the model, which would then be stored.
    """
    if is_out_of_memory(error):
        raise OutOfMemory(
            "This machine ran out of memory while the model was converted. Free some, or give a "
            "smaller --input-shape (in Python, input_shape)."
        ) from error


def ask_for_report() -> str:
    """What to tell the user after a failure that is jaxseg's."""
    if tuple(map(int, torch.__version__.split(".")[:2])) <= NEWEST_TESTED:
        return "This is a limit of jaxseg, and no fault of the model: please report it."
    major, minor = NEWEST_TESTED
    return (
        f"This is no fault of the model. jaxseg has not been tested with PyTorch "
        f"{torch.__version__}: convert with 'torch=={major}.{minor}.*', and please report it."
    )


def describe_error(error: BaseException) -> str:
    """The end of a sentence about an error: the model's line, if any, and the error in brackets."""
    line = source_lines.of_error(error, only_models=True)
    return f", at {line} ({summarise_error(error)})" if line else f" ({summarise_error(error)})"


def not_captured(error: BaseException, is_rejected: bool) -> JaxsegError:
    """The refusal of a model that export fails on even at one size."""
    if is_rejected:
        return JaxsegError(f"The model fails in PyTorch itself{describe_error(error)}.")
    if isinstance(error, GuardOnDataDependentSymNode) or "numpy" in str(error).lower():
        return JaxsegError(
            f"torch.export cannot capture this model{describe_error(error)}. It cannot follow "
            "code that branches on a tensor's values, or calls NumPy. Write that with tensor ops "
            "such as torch.where."
        )
    return JaxsegError(
        f"PyTorch runs this model, but capture failed{describe_error(error)}. {ask_for_report()}"
    )
