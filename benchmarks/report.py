"""Tables that benchmarks print as they go, and write into the docs."""

import re
from pathlib import Path

from jaxseg._utils.atomic import atomic

DOCS = Path(__file__).parent.parent / "docs"


class Table:
    """A Markdown table. In a page, it lives between `<!-- name -->` and `<!-- /name -->`."""

    def __init__(self, *header: str) -> None:
        self.lines: list[str] = []
        self.add(*header)
        self.add(*["---"] * len(header))

    def add(self, *cells: str) -> None:
        self.lines.append(f"| {' | '.join(cells)} |")
        print(self.lines[-1], flush=True)

    def write(self, page: str, name: str, caption: str = "") -> None:
        body = "\n".join([*([caption, ""] if caption else []), *self.lines])
        block = re.compile(f"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)
        text, found = block.subn(lambda _: body + "\n", (DOCS / page).read_text(encoding="utf-8"))
        if not found:
            raise SystemExit(f"docs/{page} has no place marked <!-- {name} -->.")
        with atomic(DOCS / page, overwrite=True) as temporary:
            temporary.write_text(text, encoding="utf-8")
