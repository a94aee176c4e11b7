"""Logits for tokens that continue earlier ones: the KV-cache path of `generate` and of exports."""

from itertools import count
from typing import Protocol

import torch
from torch import Tensor

from normstack.model.decoder import Decoder
from normstack.model.positions import Positions


class Cache(Protocol):
    """The part of transformers' cache that we use. Tensors are [batch, heads, seq, size]."""

    def get_seq_length(self) -> int: ...

    def update(self, keys: Tensor, values: Tensor, slot: int, /) -> tuple[Tensor, Tensor]: ...


class KeyValueCache:
    def __init__(self) -> None:
        self._slots: dict[int, tuple[Tensor, Tensor]] = {}

    def get_seq_length(self) -> int:
        return self._slots[0][0].shape[2] if self._slots else 0

    def update(self, keys: Tensor, values: Tensor, slot: int, /) -> tuple[Tensor, Tensor]:
        if earlier := self._slots.get(slot):
            keys, values = torch.cat([earlier[0], keys], 2), torch.cat([earlier[1], values], 2)
        self._slots[slot] = keys, values
        return keys, values


def continue_logits(
    decoder: Decoder,
    tokens: Tensor,
    cache: Cache | None = None,
    is_text: Tensor | None = None,
    places: Tensor | None = None,
    last: int = 0,
) -> Tensor:
    """[batch, seq, vocabulary], for the `last` tokens only unless that is 0. Attention is plainly causal.

    `is_text` is [batch, cached + seq] and false for padding. `places` are RoPE's positions.
    """
    slots = count()  # by call and not by block, since a scheme may attend twice

    def remember(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return (keys, values) if cache is None else cache.update(keys, values, next(slots))

    blueprint, dtype = decoder.blueprint, next(decoder.parameters()).dtype
    earlier = 0 if cache is None else cache.get_seq_length()
    positions = Positions.following(earlier, tokens, blueprint, dtype, remember, is_text, places)
    streams = decoder.start(tokens)
    for block in decoder.blocks:
        streams = block(positions, *streams)
    kept = tuple(stream.unflatten(0, tokens.shape)[:, -last:].flatten(0, 1) for stream in streams)
    return decoder.finish(kept).unflatten(0, (len(tokens), -1))[..., : blueprint.vocab_size]
