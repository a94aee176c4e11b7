"""Causal grouped-query attention with RoPE and optional norms inside."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from normstack.model.blueprint import Blueprint
from normstack.model.norms import Norm, Span, inner_norm
from normstack.model.positions import Positions
from normstack.parallel.layers import ColumnLinear, RowLinear


class Attention(nn.Module):
    def __init__(self, name: str, blueprint: Blueprint) -> None:
        super().__init__()
        model, group, scheme = blueprint.model, blueprint.group, blueprint.scheme
        heads = {"q": model.heads, "k": model.key_heads, "v": model.key_heads}
        self.head_size = model.head_size
        self.local_heads = [count // group.size for count in heads.values()]
        sizes = {f"{name}.{part}_proj.weight": count * model.head_size for part, count in heads.items()}
        self.qkv = ColumnLinear(model.width, sizes, group)
        self.rotate = Positions.rotate  # the fast path puts a compiled one here
        self.head_norms = nn.ModuleDict()
        for part, count in heads.items():
            if part in scheme.joint_norms + scheme.head_norms + ("qk" if model.qk_norm else ""):
                spanned, span = (count, Span.SPLIT) if part in scheme.joint_norms else (1, Span.HEAD)
                size = spanned * model.head_size
                self.head_norms[part] = Norm(f"{name}.{part}_norm", blueprint, size, span, "rmsnorm")
        self.inner_norm = inner_norm(name, blueprint, model.width)
        self.out = RowLinear(model.width, f"{name}.o_proj.weight", model.width, group)

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        projected = self.qkv(x).unflatten(-1, (-1, self.head_size)).split(self.local_heads, dim=1)
        q, k, v = (
            self._normalise(part, heads).unflatten(0, (-1, positions.seq_len))
            for part, heads in zip("qkv", projected, strict=True)
        )
        if not self.head_norms:
            v = v.contiguous()  # or backward would keep the unrotated q and k, which share its memory
        q, k, v = (
            heads.transpose(1, 2) for heads in (self.rotate(positions, q), self.rotate(positions, k), v)
        )
        if positions.remember:
            k, v = positions.remember(k, v)
        queries_per_key = q.shape[1] // k.shape[1]
        if positions.mask is not None and queries_per_key > 1:
            # Not every kernel that takes a mask takes grouped heads, and the fallback stores all scores.
            k, v = (heads.repeat_interleave(queries_per_key, dim=1) for heads in (k, v))
        # A lone query after cached keys sees them all.
        is_causal = positions.mask is None and q.shape[2] == k.shape[2]
        attended = functional.scaled_dot_product_attention(
            q, k, v, positions.mask, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1]
        )
        inner = attended.transpose(1, 2).flatten(2).flatten(0, 1)
        return self.out(self.inner_norm.for_sublayer(inner) if self.inner_norm else inner)

    def _normalise(self, part: str, heads: Tensor) -> Tensor:
        if part not in self.head_norms:
            return heads
        norm: Any = self.head_norms[part]
        return norm.for_sublayer(heads.flatten(1) if norm.is_split else heads).view_as(heads)
