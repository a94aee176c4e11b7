"""Everything that the model's parts need to know to build themselves."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from normstack.model.kernels import plain
from normstack.model.schemes.base import Scheme
from normstack.parallel.layers import TensorGroup

if TYPE_CHECKING:  # an export carries this file to machines without pydantic
    from normstack.configs.schema import ModelConfig


@dataclass(frozen=True)
class Blueprint:
    model: "ModelConfig"
    scheme: Scheme
    vocab_size: int
    group: TensorGroup = field(default_factory=TensorGroup)
    add_norm: plain.AddNorm = plain.add_norm
    recompute: str = "none"
    document_end: int | None = None
    """Attention does not reach back past this token."""


def norm_kernel(fused: bool, lean: bool = False) -> plain.AddNorm:
    if not fused:
        return plain.add_norm
    from normstack.model.kernels.fused import add_norm  # Triton is absent from CPU installs

    return partial(add_norm, lean=lean)
