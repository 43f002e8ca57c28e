"""The way in. `Predictor`, `fit`, validation and `SpatialParallel` each state a problem here.

problem = Problem("square", lambda tensors, x: (pointwise([x], fn=jnp.square), ()), ...)
call = Engine().call(problem)
outputs, extras, saved = call.forward(tensors, x)
"""

from collections.abc import Sequence

from jaxseg.engine.cache import GRAPH, Cache
from jaxseg.engine.call import Call
from jaxseg.engine.choose import Builder, Choice
from jaxseg.engine.mixed_sizes import MixedSizes
from jaxseg.engine.problem import Problem
from jaxseg.engine.shared import SharedProgram
from jaxseg.engine.sharing import Sharing
from jaxseg.engine.workload import Workload
from jaxseg.graph.locality import Size

_FORWARD_AND_BACKWARD = Builder()


class Engine:
    """Finds or makes the program for each of one caller's problems."""

    def __init__(self) -> None:
        self.cache = Cache()
        self._sharing = Sharing(self.cache)

    def call(
        self,
        problem: Problem,
        builder: Builder = _FORWARD_AND_BACKWARD,
        upcoming: Sequence[Problem] = (),
    ) -> Call:
        """The way to run a problem now. It compiles if it must, and runs nothing.

        Args:
            problem: The first of its size gets a program of its own. Later sizes may share one.
            builder: Makes the candidate programs.
            upcoming: Problems that are known to follow, and that the caller could run side by side
                with this one. Knowing their sizes saves compiling.

        Raises:
            DoesNotFit: No program fits the budget.
        """
        workload = self.workload(problem)
        can_share = not (problem.no_graph or problem.chunks or self._has_own_program(problem))
        if can_share:
            call = self._sharing.call(workload, builder, list(map(self.workload, upcoming)))
            if call is not None:
                return call
        return Call(workload, self.choice(problem, builder).program())

    def call_beside(self, call: Call, problem: Problem) -> Call | None:
        """A call for another problem in the same shared program, if that can serve it."""
        programs = self.cache.recent(SharedProgram)
        shared = next((each for each in programs if each.choice.chosen is call.program), None)
        if shared is None or shared.family != problem.family:
            return None
        return self._sharing.call_of(shared, self.workload(problem))

    def call_for_examples(
        self, problem: Problem, sizes: Sequence[Size], builder: Builder = _FORWARD_AND_BACKWARD
    ) -> Call | None:
        """The way to run a batch whose examples are padded, as if none of them were.

        Args:
            problem: Its maps have the padded size.
            sizes: The true size of each example. The call's sizing has a row for each.
            builder: Makes the candidate programs.

        Returns:
            None if the network cannot mask the padding, or would need tiles.
        """
        key = "mixed sizes", problem.key
        return self.cache.get(key, lambda: MixedSizes(problem, builder, self.cache)).call(sizes)

    def choice(self, problem: Problem, builder: Builder = _FORWARD_AND_BACKWARD) -> Choice:
        """The search for a program that is the problem's own."""
        workload = self.workload(problem)
        return self.cache.get(("choice", problem.key), lambda: Choice(workload, builder))

    def workload(self, problem: Problem) -> Workload:
        return self.cache.get(("workload", problem.key), lambda: Workload(problem), GRAPH)

    def output_shapes(self, problem: Problem) -> list[tuple[int, ...]]:
        """The shape of each of a problem's outputs. Nothing is compiled."""
        workload = self.workload(problem)
        # After the first size, the outline is the graph that is likely to be needed anyway.
        may_share = not self._has_own_program(problem) and self._sharing.relatives(workload)
        outline = workload.outline if may_share else None
        return (outline or workload).output_shapes

    def _has_own_program(self, problem: Problem) -> bool:
        choice = self.cache.peek(("choice", problem.key))
        return choice is not None and choice.chosen is not None
