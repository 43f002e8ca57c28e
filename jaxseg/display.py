"""Named facts as a table, for a terminal or a notebook."""

import html
from collections.abc import Sequence

Facts = Sequence[tuple[str, str]]


def as_text(facts: Facts) -> str:
    """Names from a file may hold control characters, which a terminal would obey."""
    indent = max(len(name) for name, _ in facts) + 2
    lines = [
        f"{name + ':' if not row else '':<{indent}}{line}"
        for name, text in facts
        for row, line in enumerate(text.split("\n"))
    ]
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def as_html(facts: Facts) -> str:
    style = 'style="text-align: left; vertical-align: top; white-space: pre-wrap"'
    rows = (f"<th {style}>{name}</th><td {style}>{html.escape(text)}</td>" for name, text in facts)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
