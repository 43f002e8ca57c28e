"""Importing jaxseg and asking for help are instant, because they load nothing heavy."""

import subprocess
import sys

HELP = """
import sys
from jaxseg.cli import app

for command in [[], *([c.callback.__name__] for c in app.registered_commands)]:
    assert app([*command, "--help"], standalone_mode=False) == 0
heavy = {"jax", "numpy", "torch", "flax", "scipy", "PIL", "matplotlib"} & set(sys.modules)
assert not heavy, heavy
"""

# JAX refuses to make CPU devices once a backend has started.
NAMES = """
import sys
import jaxseg

assert "jax" not in sys.modules
for name in jaxseg.__all__:
    getattr(jaxseg, name)
assert not {"torch", "matplotlib"} & set(sys.modules)
jaxseg.use_cpu_devices(3)
assert jaxseg.make_mesh().size == 3
"""


def run(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_help_imports_nothing_heavy():
    run(HELP)


def test_no_public_name_starts_a_backend_or_imports_torch():
    run(NAMES)
