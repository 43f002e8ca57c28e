"""The manual's examples run, its links lead somewhere, and the notebooks run."""

import doctest
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxseg
from tests.helpers import run_cli
from tests.scratch import ROOT, fill

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def each(name, paths):
    return pytest.mark.parametrize(name, paths, ids=lambda path: path.name)


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def run_shell(script):
    """Plain jaxseg commands run in this process, which saves starting JAX for each."""
    commands = [
        shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines()
    ]
    if re.search(r"[|&;<>$*]", script) or any(words[0] != "jaxseg" for words in commands if words):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(["bash", "-ec", script], env={**os.environ, "PATH": path}, check=True)
        return
    for words in filter(None, commands):
        result = run_cli(*words[1:])
        assert result.code == 0, f"{shlex.join(words)}\n{result.err}"


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scratch")
    fill(folder)
    return folder


@pytest.mark.slow
@each("page", [page for page in PAGES if blocks(page)])
def test_the_examples_run(page, scratch, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(scratch, tmp_path / "work"))
    if "jaxseg convert model.pth\n" in page.read_text("utf-8"):
        shutil.rmtree("model.jaxseg")

    def already_made(count):
        assert count <= jax.device_count()

    monkeypatch.setattr(jaxseg, "use_cpu_devices", already_made)
    names = {"__name__": "example"}
    for language, code in blocks(page):
        if language == "sh":
            run_shell(code)
        else:
            exec(compile(code, page.name, "exec"), names)


@each("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.S)
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", file.read_text("utf-8").lower(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page_and_notebook():
    readme = PAGES[0].read_text("utf-8")
    assert not [path.name for path in PAGES[1:] + NOTEBOOKS if f"{path.name})" not in readme]


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    inner = [n for name in jaxseg.__all__ for n in getattr(getattr(jaxseg, name), "__all__", ())]
    assert not [name for name in jaxseg.__all__ + inner if not re.search(rf"[`.]{name}\b", page)]


@each("notebook", NOTEBOOKS)
def test_a_notebook_is_stored_with_pictures_and_is_small(notebook):
    cells = [c for c in json.loads(notebook.read_bytes())["cells"] if c["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any(kind.startswith("image/") for output in outputs for kind in output.get("data", ()))
    assert not re.search(
        r"site-packages|Traceback|/(home|root|tmp|Users)/\w+/",
        json.dumps(
            [[output.get("text"), output.get("data", {}).get("text/plain")] for output in outputs]
        ),
    )
    assert notebook.stat().st_size < 300_000


@pytest.mark.slow
@each(
    "notebook",
    [
        pytest.param(n, marks=[] if "how_it_works" in n.name else pytest.mark.exhaustive)
        for n in NOTEBOOKS
    ],
)
def test_a_notebook_runs(notebook):
    pytest.importorskip("nbclient")
    from notebooks.run import execute

    execute(notebook)


NEED_TORCH = ["SpatialParallel", "from_torch", "to_torch"]


@pytest.mark.parametrize(
    "name", ["Predictor", "UNet", "fit", "halos", "layers", "make_mesh", "save", *NEED_TORCH]
)
def test_the_example_in_a_docstring_runs(name, tmp_path, monkeypatch):
    if name in NEED_TORCH:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(getattr(jaxseg, name).__doc__, {}, name, None, 0)
    assert test.examples and not doctest.DocTestRunner().run(test).failed
