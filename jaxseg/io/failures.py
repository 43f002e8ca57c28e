"""What to say of a file that cannot be read: it is damaged, or it is sound but needs a codec."""

from collections.abc import Iterator
from contextlib import contextmanager

from jaxseg._utils.formatting import printable
from jaxseg.errors import JaxsegError


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn whatever a library raises on a bad file into a short message."""
    try:
        yield
    except (JaxsegError, MemoryError):
        raise
    except PermissionError:
        raise JaxsegError(f"There is no permission to read {name}.") from None
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        raise damaged(name, lines[-1] if lines else type(error).__name__) from error


def damaged(name: str, why: str) -> JaxsegError:
    """Build the error for a file that is broken. `why` is the symptom."""
    return JaxsegError(
        f"Cannot read {name}: it is truncated or damaged, or is not what its name says "
        f"({printable(why[:160].rstrip('. '))}). Copy or export it again."
    )


def missing_codec(name: str, codec: str, remedy: str = "") -> JaxsegError:
    """Build the error for a sound file that no installed library can decode."""
    return JaxsegError(
        f"{name} is stored with the codec {printable(codec)}, which is missing here. "
        + (remedy or "Save it again with gzip, or without compression.")
    )
