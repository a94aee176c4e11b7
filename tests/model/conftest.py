"""Triton is set to interpret or to compile when it is first imported, so each mode gets a process."""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.model import triton_modes

pytest.register_assert_rewrite("tests.model.helpers")


def call(function, *arguments):
    return function(*arguments)


def worker(set_up, *arguments):
    if not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_up, arguments) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(scope="package")
def run_fused():
    """Calls a function where the fused kernels run: on the GPU, or else in Triton's interpreter."""
    if torch.cuda.is_available():
        yield call
    else:
        yield from worker(triton_modes.interpret)


@pytest.fixture(scope="module")
def run_compiler(tmp_path_factory):
    yield from worker(triton_modes.compile_for_sm90, str(tmp_path_factory.mktemp("triton")))


@pytest.fixture(params=["plain", "fused"])
def with_each_kernel(request):
    """Calls a function with `fused`, a bool, as its first argument."""
    fused = request.param == "fused"
    run = request.getfixturevalue("run_fused") if fused else call
    return lambda function, *arguments: run(function, fused, *arguments)
