"""What the tests of whole commands share."""

from tests.helpers import run_cli


def predict(words):
    result = run_cli("predict", "model.jaxseg", "--devices", 1, *words.split())
    assert result.code == 0, result.err
    return result
