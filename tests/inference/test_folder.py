import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import jaxseg
from tests.helpers import run_cli, small_unet
from tests.io.files import RGB

_HOST = """
import sys, jax
address, index = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
)
from jaxseg.cli import main
sys.argv = ["jaxseg", "predict", "../model.jaxseg", "in", "-o", "out"]
main()
"""


@pytest.mark.slow
def test_two_hosts_stay_in_step_and_only_the_first_writes(tmp_path):
    """Each has its own disk. Image a is done on the first. On the second, b and d are others."""
    model = small_unet(classes=3, widths=(4, 4))
    jaxseg.save(model, tmp_path / "model.jaxseg")
    hosts = [tmp_path / "first", tmp_path / "second"]
    for host in hosts:
        (host / "in").mkdir(parents=True)
        for name in "abcd":
            Image.fromarray(RGB).save(host / "in" / f"{name}.png")
    done = hosts[0] / "out" / "a.png"
    assert (
        run_cli("predict", tmp_path / "model.jaxseg", hosts[0] / "in", "-o", done.parent).code == 0
    )
    for name in "bcd":
        done.with_stem(name).unlink()
    written = done.stat().st_mtime_ns
    Image.fromarray(255 - RGB).save(hosts[1] / "in" / "d.png")
    (hosts[1] / "in" / "b.png").write_text("damaged")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = [
        subprocess.Popen([sys.executable, "-c", _HOST, address, str(i)], cwd=host)
        for i, host in enumerate(hosts)
    ]
    try:
        assert [process.wait(180) for process in processes] == [1, 1]
    finally:
        for process in processes:
            process.kill()
    assert sorted(path.name for path in done.parent.glob("*.png")) == ["a.png", "c.png"]
    assert done.stat().st_mtime_ns == written
    assert not (hosts[1] / "out").exists()
    expected = jaxseg.Predictor(model).segment(RGB)
    np.testing.assert_array_equal(Image.open(hosts[0] / "out" / "c.png"), expected)
