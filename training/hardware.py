"""What the device can do, how much of its memory is in use, and making it repeat itself."""

import os
import resource
import time

import torch

from normstack.configs.devices import known_device

GIB = 2**30


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The maker's figure for a known GPU in bf16. Otherwise the best rate of a large matrix product."""
    on_gpu = device.type == "cuda"
    if on_gpu and dtype == torch.bfloat16 and (known := known_device(torch.cuda.get_device_name(device))):
        return known.tflops * 1e12
    size = 8192 if on_gpu else 384
    matrix, best = torch.ones(size, size, device=device, dtype=dtype), float("inf")
    for _ in range(8):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / GIB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB


def make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    torch.use_deterministic_algorithms(True)
