"""What Norm(alpha * x + y) costs, forward and backward, and how accurate it is in 16-bit types."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.benchmark import Timer

from normstack.model.blueprint import norm_kernel
from normstack.model.kernels.plain import NormSpec

ALPHA, EPS = 4.47, 1e-5
Norm = Callable[[Tensor, Tensor, Tensor], Tensor]


def implementations(centre: bool, on_gpu: bool) -> dict[str, Norm]:
    """Each takes x, y and the gain's offset from 1, and returns the norm in x's type."""

    def ours(fused: bool) -> Norm:
        kernel = norm_kernel(fused)
        return lambda x, y, offset: kernel(x, y, None, offset, NormSpec(centre, EPS, ALPHA, 1.0, x.dtype))[0]

    def eager(x: Tensor, y: Tensor, offset: Tensor) -> Tensor:
        norm = functional.layer_norm if centre else functional.rms_norm
        return norm(torch.add(y, x, alpha=ALPHA), x.shape[-1:], 1 + offset, eps=EPS)

    def liger(x: Tensor, y: Tensor, offset: Tensor) -> Tensor:
        from liger_kernel.transformers.functional import liger_layer_norm, liger_rms_norm

        total = torch.add(y, x, alpha=ALPHA)
        if centre:
            return liger_layer_norm(total, 1 + offset, torch.zeros_like(offset), EPS)
        return liger_rms_norm(total, 1 + offset, EPS)

    found = {"normstack": ours(on_gpu), "eager": eager}
    if on_gpu:
        found["compiled"] = torch.compile(eager, dynamic=False)
    return found | ({"liger": liger} if on_gpu and find_spec("liger_kernel") else {})


def measure_norms(shapes: list[tuple[int, int]], dtypes: list[torch.dtype]) -> Iterator[dict[str, object]]:
    on_gpu = torch.cuda.is_available()
    for (rows, width), dtype in ((shape, dtype) for shape in shapes for dtype in dtypes):
        torch.manual_seed(0)
        x, y, upstream = torch.randn(3, rows, width, device="cuda" if on_gpu else "cpu").to(dtype)
        inputs = (x, y, 0.1 * torch.randn_like(x[0]))
        for centre in (False, True):
            torch.compiler.reset()  # or it stops compiling after a few shapes
            candidates = implementations(centre, on_gpu)
            exact = _both_ways(candidates["eager"], [value.double() for value in inputs], upstream.double())()
            for name, norm in candidates.items():
                run = _both_ways(norm, list(inputs), upstream)
                output, x_grad = (
                    ((got - want).norm() / want.norm()).item() for got, want in zip(run(), exact, strict=True)
                )
                yield {
                    "shape": f"{rows}x{width}",
                    "type": str(dtype).removeprefix("torch."),
                    "norm": "layernorm" if centre else "rmsnorm",
                    "code": name,
                    "microseconds": _microseconds(run, on_gpu),
                    "output_error": output,
                    "gradient_error": x_grad,
                }


def _both_ways(norm: Norm, inputs: list[Tensor], upstream: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    def run() -> tuple[Tensor, Tensor]:
        leaves = [value.detach().requires_grad_() for value in inputs]
        output = norm(*leaves)
        return output.detach(), torch.autograd.grad(output, leaves, upstream)[0]

    return run


def _microseconds(run: Callable[[], object], on_gpu: bool) -> float:
    if on_gpu:
        from triton.testing import do_bench_cudagraph

        return 1e3 * do_bench_cudagraph(run, return_mode="median")
    timer = Timer("run()", globals={"run": run}, num_threads=torch.get_num_threads())
    return 1e6 * timer.blocked_autorange(min_run_time=0.3).median
