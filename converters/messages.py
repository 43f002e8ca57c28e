"""Parts of messages."""


def gist(error: BaseException) -> str:
    """Another library's error in one line, for a message."""
    lines = str(error).strip().splitlines() or [""]
    # TorchScript puts its own traceback first, and the cause last.
    line = lines[-1] if "TorchScript" in lines[0] else lines[0]
    return f"{type(error).__name__}: {line[:300]}".rstrip(".: ")
