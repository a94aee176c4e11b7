"""Samples a continuation, token by token."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from normstack.configs.errors import InputError
from normstack.data_pipeline.tokenizer import Tokenizer
from normstack.model.decoder import Decoder
from normstack.model.decoding import KeyValueCache, continue_logits

HALF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Sampling:
    """Applied in transformers' order: penalty, temperature, top-k, top-p."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def probabilities(self, logits: Tensor, earlier: list[int]) -> Tensor:
        logits = logits.to(torch.float64, copy=True)
        seen = logits[earlier]
        logits[earlier] = torch.where(
            seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty
        )
        best, tokens = logits.topk(
            1 if self.temperature == 0 else min(self.top_k or len(logits), len(logits))
        )
        shares = ((best - best[0]) / (self.temperature or 1)).softmax(0)
        shares[1:][shares.cumsum(0)[:-1] >= self.top_p] = 0
        return torch.zeros_like(logits).scatter(0, tokens, shares / shares.sum())


@torch.inference_mode()
def generate_tokens(
    decoder: Decoder, tokenizer: Tokenizer, prompt: list[int], sampling: Sampling, seed: int | None
) -> Iterator[int]:
    """Until the document ends. An empty prompt begins a new one."""
    generator, device = torch.Generator(), next(decoder.parameters()).device
    generator.manual_seed(generator.seed() if seed is None else seed)
    cache, tokens, unread = KeyValueCache(), list(prompt), prompt or [tokenizer.eos_id]
    while True:
        logits = continue_logits(decoder, torch.tensor([unread], device=device), cache, last=1)
        logits = logits[0, 0, : tokenizer.vocab_size].cpu()
        if not logits.isfinite().all():
            raise InputError("This checkpoint's logits are not finite. Name an earlier one.")
        token = int(sampling.probabilities(logits, tokens).multinomial(1, generator=generator))
        if token == tokenizer.eos_id:
            return
        yield token
        if unread[-1] == decoder.blueprint.document_end:  # in training, no token saw past it
            cache = KeyValueCache()
        tokens.append(token)
        unread = [token]


def stream_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """The continuation in pieces that hold only whole characters."""
    # A token's text can depend on those before it, so it is decoded with them.
    ids, shown = list(prompt), len(tokenizer.decode(prompt))
    for token in tokens:
        ids.append(token)
        if len(text := tokenizer.decode(ids).rstrip(HALF_A_CHARACTER)) > shown:
            yield text[shown:]
            shown = len(text)
    yield tokenizer.decode(ids)[shown:]
