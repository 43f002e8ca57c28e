from collections import namedtuple

import pytest

torch = pytest.importorskip("torch")

from jaxseg import JaxsegError
from jaxseg.converters.capture import outputs

FINE, COARSE, OTHER = torch.ones(1, 2, 8, 8), torch.ones(1, 2, 4, 4), torch.zeros(1, 2, 8, 8)
LABEL = torch.ones(1, 2)


@pytest.mark.parametrize(
    ("returned", "asked", "expected"),
    [
        (FINE, None, FINE),
        ((LABEL, FINE), None, FINE),
        ([COARSE, FINE, OTHER], None, FINE),
        ({"aux": OTHER, "out": FINE}, None, FINE),
        ({"logits": COARSE, "features": [FINE], "loss": None}, None, COARSE),
        ({"aux": OTHER, "out": FINE}, "aux", OTHER),
        ([FINE, COARSE], 1, COARSE),
        ([FINE, OTHER], "-1", OTHER),
        ((FINE, [OTHER, COARSE]), "1.1", COARSE),
        (namedtuple("Result", "edges mask")(OTHER, FINE), None, FINE),
    ],
)
def test_choice(returned, asked, expected):
    assert outputs.select(returned, outputs.choose(returned, asked, 4)) is expected


@pytest.mark.parametrize(
    ("returned", "asked", "message"),
    [
        ({"out": FINE}, "aux", r"no output 'aux'. It returns out \(1, 2, 8, 8\)"),
        ([FINE], 3, "no output '3'"),
        ((FINE, LABEL), 1, "does not have the shape"),
        (LABEL, None, "does not have the shape"),
        ({"class_queries_logits": FINE[0], "masks_queries_logits": FINE}, None, "query model"),
        (None, None, "no tensor"),
    ],
)
def test_refusals(returned, asked, message):
    with pytest.raises(JaxsegError, match=message):
        outputs.choose(returned, asked, 4)
