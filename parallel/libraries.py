"""DeepSpeed and megatron-core, imported without their complaints about parts that are never used here."""

import atexit
import gc
import logging
import os
import warnings

import torch

os.environ["DS_ACCELERATOR"] = "cuda" if torch.cuda.is_available() else "cpu"

logging.disable(logging.WARNING)
with warnings.catch_warnings(action="ignore"):
    import deepspeed
    from megatron.core import parallel_state, tensor_parallel
logging.disable(logging.NOTSET)

deepspeed.utils.logger.setLevel(logging.ERROR)
# Otherwise DeepSpeed probes compilers, and a CPU run spends 20 s building an operator that it never calls.
deepspeed.ops.__compatible_ops__ = {}
# Every full collection would walk these libraries' million objects, and DeepSpeed asks for many.
gc.freeze()
atexit.register(gc.unfreeze)  # or Triton reports leaks at exit

__all__ = ["deepspeed", "parallel_state", "tensor_parallel"]
