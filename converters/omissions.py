"""The steps of a source's own procedure that a recipe cannot follow."""

from dataclasses import dataclass, field

from jaxseg.display import printable
from jaxseg.errors import JaxsegError, notice

FLAG = "--skip-unsupported"


@dataclass
class Omissions:
    """A family adds each such step, and builds its recipe without it. One error names them all.

    Attributes:
        allowed: The user has agreed to go on without them.
        steps: What each step is.
    """

    allowed: bool = False
    steps: list[str] = field(default_factory=list)

    def add(self, step: str) -> None:
        if (step := printable(step)) not in self.steps:
            self.steps.append(step)

    def check(self) -> None:
        """Stop, if there are any and they are not allowed."""
        if self.steps and not self.allowed:
            them = "it" if len(self.steps) == 1 else "them"
            raise JaxsegError(
                "jaxseg cannot follow all of the source's own procedure, so its masks would "
                f"differ:{self._lines()}\nTo go on without {them}, run jaxseg convert with {FLAG}"
            )

    def report(self) -> None:
        if self.steps:
            notice(f"Masks will differ from the source's, since {FLAG} leaves out:{self._lines()}")

    def _lines(self) -> str:
        return "".join(f"\n  - {step}" for step in self.steps)
