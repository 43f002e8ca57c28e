"""Sizes, names and tables of facts as text, for a terminal or a notebook."""

import html
from collections.abc import Iterable, Sequence

# The rows of a table with two columns: a name, and text that may have several lines.
Facts = Sequence[tuple[str, str]]


def format_shape(sizes: Sequence[int]) -> str:
    """Write sizes as `--shape` takes them, such as "512x512"."""
    return "x".join(map(str, sizes))


def abbreviate(names: Iterable[str], limit: int = 4) -> str:
    """List the first few names for a message, and count the rest."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def printable(text: object) -> str:
    """Escape control characters, so that text from a file or its name cannot act on a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def as_text(facts: Facts) -> str:
    """Lay out the facts in two aligned columns, for a terminal."""
    indent = max(len(name) for name, _ in facts) + 2
    lines = [
        f"{name + ':' if not row else '':<{indent}}{line}"
        for name, text in facts
        for row, line in enumerate(text.split("\n"))
    ]
    return "\n".join(map(printable, lines))


def as_html(facts: Facts) -> str:
    """Lay out the facts as an HTML table, for a notebook."""
    style = 'style="text-align: left; vertical-align: top; white-space: pre-wrap"'
    rows = (f"<th {style}>{name}</th><td {style}>{html.escape(text)}</td>" for name, text in facts)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def summarise_error(error: BaseException) -> str:
    """Summarise another library's error in one line, for a message."""
    lines = str(error).strip().splitlines() or [""]
    # TorchScript puts its own traceback first, and the cause last.
    line = lines[-1] if "TorchScript" in lines[0] else lines[0]
    return f"{type(error).__name__}: {line[:300]}".rstrip(".: ")
