import shutil
from pathlib import Path

import pytest

from rlkernel.grading.config import GraderConfig
from rlkernel.grading.machine import visible_gpus
from rlkernel.grading.scheduling.local import LocalGrader


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not visible_gpus():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("nvcc"):
        import torch

        if not (shutil.which("nvcc") and torch.version.cuda):
            pytest.skip("needs nvcc and a CUDA build of torch")


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    """One build cache for all tests, so that the runtime library is built once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
async def grader(cache_dir):
    async with LocalGrader(GraderConfig(cache_dir=cache_dir)) as opened:
        yield opened


@pytest.fixture
def old_example(tmp_path):
    """A copy of the example run of 0.1.0: 140 kernels, judged by grader version 1."""
    shutil.unpack_archive(Path(__file__).parent / "stored/v1/example.tar.xz", tmp_path / "old", filter="data")
    return tmp_path / "old/example"
