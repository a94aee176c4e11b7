"""What attention knows about where tokens stand: RoPE's angles, what each may see, and earlier keys."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from normstack.model.blueprint import Blueprint

Remember = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Positions:
    seq_len: int
    cos: Tensor
    signed_sin: Tensor
    mask: Tensor | None
    """Added to the scores. None means causal, which has faster kernels."""
    remember: Remember | None = None
    """Stores the new keys and values, and gives them back behind the earlier ones."""

    @classmethod
    def of(cls, tokens: Tensor, blueprint: Blueprint, dtype: torch.dtype) -> "Positions":
        seq_len, model = tokens.shape[1], blueprint.model
        table_dtype = torch.promote_types(dtype, torch.float32)
        tables = _rope_tables(seq_len, model.head_size, model.rope_theta, tokens.device, table_dtype)
        end = blueprint.document_end
        return cls(seq_len, *tables, None if end is None else _document_mask(tokens == end, dtype))

    @classmethod
    def following(
        cls,
        earlier: int,
        tokens: Tensor,
        blueprint: Blueprint,
        dtype: torch.dtype,
        remember: Remember | None,
        is_text: Tensor | None,
        places: Tensor | None,
    ) -> "Positions":
        """After `earlier` cached tokens. `is_text` covers those too, and is false for padding."""
        seq_len, model, device = tokens.shape[1], blueprint.model, tokens.device
        places = torch.arange(earlier, earlier + seq_len) if places is None else places
        table_dtype = torch.promote_types(dtype, torch.float32)
        tables = _rope_at(places, model.head_size, model.rope_theta, device, table_dtype)
        if is_text is None and (earlier == 0 or seq_len == 1):
            return cls(seq_len, *tables, None, remember)
        keys = torch.arange(earlier + seq_len, device=device)
        queries = keys[earlier:, None]
        visible = keys < queries if is_text is None else (keys < queries) & is_text[:, None, None, :]
        # Padding sees itself, or its softmax would be over nothing.
        return cls(seq_len, *tables, _additive(visible | (keys == queries), dtype), remember)

    def rotate(self, heads: Tensor) -> Tensor:
        """RoPE on [batch, seq, heads, size], in fp32. Dimension i pairs with i + size/2, as in Llama."""
        wide = heads.to(self.cos.dtype)
        partners = wide.roll(heads.shape[-1] // 2, -1)
        return torch.addcmul(wide * self.cos, partners, self.signed_sin).to(heads.dtype)


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # backward could not use tables cached during inference
def _rope_tables(
    seq_len: int, head_size: int, theta: float, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _rope_at(torch.arange(seq_len), head_size, theta, device, dtype)


def _rope_at(
    places: Tensor, head_size: int, theta: float, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    frequencies = theta ** (-torch.arange(0, head_size, 2, dtype=torch.float64) / head_size)
    angles = places.to(frequencies.device).double()[..., None, None] * frequencies
    cos, sin = angles.cos().to(device, dtype), angles.sin().to(device, dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _document_mask(is_end: Tensor, dtype: torch.dtype) -> Tensor:
    document = is_end.cumsum(1) - is_end.long()  # an end token belongs to the document it closes
    return _additive((document[:, None, :, None] == document[:, None, None, :]).tril(), dtype)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, -torch.inf)
