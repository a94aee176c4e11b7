"""Sets up a fresh process for Triton on a machine that may have no GPU."""

import os
from types import SimpleNamespace

COMPILED = []


def interpret():
    os.environ["TRITON_INTERPRET"] = "1"


def compile_for_sm90(cache):
    """Each launch is specialised and compiled as on an H100, then put in COMPILED instead of run."""
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_CACHE_DIR"] = cache
    import triton
    from triton.backends.compiler import GPUTarget

    from normstack.model.kernels import fused

    class CompileOnly:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *args, **options: COMPILED.append(
                self.kernel.run(*args, grid=grid, warmup=True, **options)
            )

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    fused.forward_kernel = CompileOnly(fused.forward_kernel)
    fused.backward_kernel = CompileOnly(fused.backward_kernel)
