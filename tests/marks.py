"""Marks that several suites share."""

from importlib.util import find_spec

import pytest

needs_gpu_compiler = pytest.mark.skipif(not find_spec("jax_cuda12_plugin"), reason="no CUDA plugin")
