"""Generated models that hold every idiom between them. `python -m tests.generated` tries more."""

import random

import pytest

torch = pytest.importorskip("torch")

from tests.generated import wrapped
from tests.generated.idioms import IDIOMS
from tests.generated.live_idioms import LIVE_IDIOMS
from tests.generated.trial import trial

pytestmark = [pytest.mark.slow, pytest.mark.tiny]
BEYOND = [name for name, (kind, *_) in IDIOMS.items() if kind == "beyond"]
FOLLOWED = [name for name in IDIOMS if name not in BEYOND]
random.Random(0).shuffle(FOLLOWED)
GROUPS = [FOLLOWED[first : first + 3] for first in range(0, len(FOLLOWED), 3)]
LIVE = [*LIVE_IDIOMS, *BEYOND]
random.Random(0).shuffle(LIVE)
LIVE_GROUPS = [LIVE[first : first + 4] for first in range(0, len(LIVE), 4)]


@pytest.mark.parametrize("names", GROUPS, ids="+".join)
def test_a_generated_model_does_what_pytorch_does(names):
    verdict, detail = trial(GROUPS.index(names), names)
    if torch.__version__ < "2.10" and verdict == "refused" and "was not captured" in detail:
        pytest.xfail("PyTorch 2.9 leaves a branch uncaptured that later ones find.")
    assert (verdict, detail) == ("right", "")


@pytest.mark.parametrize("name", BEYOND)
def test_what_a_graph_cannot_hold_is_refused_at_its_line(name):
    verdict, message = trial(0, [name])
    assert verdict == "refused"
    assert "generated/idioms.py:" in message


@pytest.mark.parametrize(
    "names",
    [*LIVE_GROUPS, *(pytest.param(names, marks=pytest.mark.exhaustive) for names in GROUPS)],
    ids="+".join,
)
def test_a_wrapped_model_trains_as_it_does_in_pytorch(names):
    assert wrapped.trial([*LIVE_GROUPS, *GROUPS].index(names), names) == ("right", "")
