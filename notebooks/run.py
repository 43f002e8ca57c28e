"""Run notebooks on the CPU and store their outputs: `python notebooks/run.py NOTEBOOK...`."""

import os
import sys
from pathlib import Path

import nbclient
import nbformat


def execute(path: Path) -> nbformat.NotebookNode:
    """The notebook with fresh outputs. A cell that fails raises."""
    client = nbclient.NotebookClient(
        nbformat.read(path, 4),
        timeout=900,
        record_timing=False,
        coalesce_streams=True,
        # With no GPU, the CUDA plugin's native code complains on stderr as it loads.
        extra_arguments=["--IPKernelApp.capture_fd_output=False"],
    )
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}
    return client.execute(cwd=str(path.parent), env=env)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        nbformat.write(execute(Path(name)), name)
