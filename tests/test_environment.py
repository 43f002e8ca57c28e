import os

from jaxseg._utils import environment
from jaxseg.sharding import devices
from tests.helpers import run_cli


def test_two_builds_of_cudnn_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "has_nvidia_gpu", lambda: True)
    for major in (12, 13):
        (tmp_path / f"nvidia_cudnn_cu{major}-9.0.dist-info").mkdir()
        (tmp_path / f"nvidia_cudnn_cu{major}-9.0.dist-info" / "METADATA").write_text("Version: 9.0")
    monkeypatch.syspath_prepend(tmp_path)
    result = run_cli("info")
    assert result.code == 0 and "builds of nvidia-cudnn" in result.err


def test_a_machine_with_no_driver_skips_the_cuda_check(monkeypatch):
    for has_driver in (True, False):
        monkeypatch.delenv("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", raising=False)
        monkeypatch.setattr(environment, "has_nvidia_gpu", lambda found=has_driver: found)
        environment.skip_check_of_idle_cuda()
        assert ("JAX_SKIP_CUDA_CONSTRAINTS_CHECK" in os.environ) != has_driver
