"""The kernels compile for an H100 with the arguments that real calls pass. Needs no GPU."""

import re
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile

import pytest
import torch

from normstack.configs.loader import load_config, preset_names
from normstack.model.blueprint import norm_kernel
from normstack.model.kernels.plain import NormSpec
from tests.model.triton_modes import COMPILED

PRESETS = [load_config(name).model for name in preset_names()]


def compile_call(shape, centre, has_operands, lean=False):
    """For the forward and the backward kernel: bytes of spilled registers, and the types of offsets."""
    from triton import knobs

    COMPILED.clear()
    x = torch.zeros(shape, dtype=torch.float32 if has_operands else torch.bfloat16, requires_grad=True)
    y, second = (x.bfloat16(), x.clone()) if has_operands else (None, None)
    spec = NormSpec(centre, 1e-5, 1.0, 1.0, torch.float32 if lean else torch.bfloat16)
    outputs = norm_kernel(True, lean)(x, y, second, torch.zeros(shape[-1], dtype=torch.bfloat16), spec)
    outputs += tuple(getattr(outputs[0], "rounded", {}).values())
    sum(output.sum() for output in outputs if output is not None).backward()
    reports = []
    for kernel in COMPILED:
        assert ".target sm_90" in kernel.asm["ptx"]
        with NamedTemporaryFile(suffix=".cubin") as cubin:
            Path(cubin.name).write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output(
                [knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
            )
        spilled = sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))
        # Whatever multiplies a row by a width or a stride.
        products = set(re.findall(r"arith\.muli [^:]*: (?:tensor<(?:\d+x)+)?(i\d+)", kernel.asm["ttir"]))
        reports.append((spilled, products))
    return reports


def assert_compiles_well(run_compiler, *call):
    assert run_compiler(compile_call, *call) == [(0, {"i64"})] * 2


@pytest.mark.parametrize("width", sorted({model.width for model in PRESETS}))
@pytest.mark.parametrize("lean", [False, True])
def test_the_fullest_call_fits_the_registers(run_compiler, width, lean):
    assert_compiles_well(run_compiler, (64, width), True, True, lean)


@pytest.mark.parametrize("size", sorted({model.head_size for model in PRESETS}))
def test_per_head_norms_with_absent_operands(run_compiler, size):
    assert_compiles_well(run_compiler, (64, 6, size), False, False)


@pytest.mark.parametrize("shape", [(1, 1), (1, 768), (3, 1, 50)])
def test_sizes_of_one_which_triton_turns_into_constants(run_compiler, shape):
    assert [offsets for _, offsets in run_compiler(compile_call, shape, False, True)] == [{"i64"}] * 2
