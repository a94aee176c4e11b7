"""Causal grouped-query attention with RoPE and optional norms inside."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from normstack.model.blueprint import Blueprint
from normstack.model.norms import Norm, Span, inner_norm
from normstack.model.positions import Positions
from normstack.parallel.layers import ColumnLinear, RowLinear


def split_and_rotate(heads: Tensor, counts: list[int], positions: Positions) -> tuple[Tensor, ...]:
    """From [batch, seq, heads, size] to q, k and v. Compiled, it is one kernel each way."""
    q, k, v = heads.split(counts, dim=2)
    # A copy of v, or backward would keep the unrotated q and k, which share its memory.
    return positions.rotate(q), positions.rotate(k), v.contiguous()


class Attention(nn.Module):
    def __init__(self, name: str, blueprint: Blueprint) -> None:
        super().__init__()
        model, group, scheme = blueprint.model, blueprint.group, blueprint.scheme
        heads = {"q": model.heads, "k": model.key_heads, "v": model.key_heads}
        self.head_size = model.head_size
        self.local_heads = [count // group.size for count in heads.values()]
        sizes = {f"{name}.{part}_proj.weight": count * model.head_size for part, count in heads.items()}
        self.qkv = ColumnLinear(model.width, sizes, group)
        # The fast path puts compiled ones here.
        self.rotate, self.split_and_rotate = Positions.rotate, split_and_rotate
        self.head_norms = nn.ModuleDict()
        for part, count in heads.items():
            if part in scheme.joint_norms + scheme.head_norms + ("qk" if model.qk_norm else ""):
                spanned, span = (count, Span.SPLIT) if part in scheme.joint_norms else (1, Span.HEAD)
                size = spanned * model.head_size
                self.head_norms[part] = Norm(f"{name}.{part}_norm", blueprint, size, span, "rmsnorm")
        self.inner_norm = inner_norm(name, blueprint, model.width)
        self.out = RowLinear(model.width, f"{name}.o_proj.weight", model.width, group)

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        projected = self.qkv(x).view(-1, positions.seq_len, sum(self.local_heads), self.head_size)
        if self.head_norms:
            q, k, v = map(self._normalise, "qkv", projected.split(self.local_heads, dim=2))
            q, k = self.rotate(positions, q), self.rotate(positions, k)
        else:
            q, k, v = self.split_and_rotate(projected, self.local_heads, positions)
        q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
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
        inner = attended.transpose(1, 2).reshape(-1, q.shape[1] * self.head_size)
        return self.out(self.inner_norm.for_sublayer(inner) if self.inner_norm else inner)

    def _normalise(self, part: str, heads: Tensor) -> Tensor:
        if part not in self.head_norms:
            return heads
        norm: Any = self.head_norms[part]
        rows = heads.flatten(0, 1)
        return norm.for_sublayer(rows.flatten(1) if norm.is_split else rows).view_as(heads)
