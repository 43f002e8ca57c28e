import pytest


@pytest.fixture
def runs(monkeypatch):
    """The program of each forward pass that runs on the devices."""
    from jaxseg.converters.parallel.run import Run

    programs = []
    forward = Run.forward

    def noted(run, home):
        outputs = forward(run, home)
        programs.append(run.call.program)
        return outputs

    monkeypatch.setattr(Run, "forward", noted)
    return programs
