"""DeepSpeed and megatron-core, imported without their complaints about parts that are never used here."""

import atexit
import gc
import logging
import os
import sys
import warnings

import torch

os.environ["DS_ACCELERATOR"] = "cuda" if torch.cuda.is_available() else "cpu"

logging.disable(logging.WARNING)
# Given py-cpuinfo, DeepSpeed waits a second for the clock rate. Without it, it asks lscpu.
sys.modules.setdefault("cpuinfo", None)  # type: ignore[arg-type]
with warnings.catch_warnings(action="ignore"):
    import deepspeed
    from megatron.core import parallel_state, tensor_parallel
del sys.modules["cpuinfo"]
logging.disable(logging.NOTSET)

deepspeed.utils.logger.setLevel(logging.ERROR)
# Otherwise a CPU run first spends 20 s compiling an all-reduce that training never calls.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# Every full collection would walk these libraries' million objects, and DeepSpeed asks for many.
gc.freeze()
atexit.register(gc.unfreeze)  # or Triton reports leaks at exit

__all__ = ["deepspeed", "parallel_state", "tensor_parallel"]
