"""The causal decoder, whole or as one pipeline stage."""

from torch import Tensor, nn

from normstack.model.block import Block, Merge
from normstack.model.blueprint import Blueprint
from normstack.model.kernels.plain import at_least_fp32
from normstack.model.learned import Learned
from normstack.model.loss import summed_loss
from normstack.model.positions import Positions
from normstack.model.recompute import call_block
from normstack.model.schemes.base import Streams
from normstack.parallel.layers import Vocabulary

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Decoder(nn.Module):
    """The blocks with these global indices. The embedding comes with the first, the head with the last."""

    def __init__(self, blueprint: Blueprint, blocks: range | None = None) -> None:
        super().__init__()
        model = blueprint.model
        blocks = blocks or range(model.layers)
        self.blueprint = blueprint
        self.is_first, self.is_last = blocks.start == 0, blocks.stop == model.layers
        self.vocabularies = nn.ModuleList()
        if self.is_first:
            self._add_vocabulary(EMBEDDING)
            if model.norm == "dyt":
                self.embedding_scale = Learned("model.embed_scale_offset", (1,), blueprint)
        self.blocks = nn.ModuleList(Block(index, blueprint) for index in blocks)
        if self.is_last:
            self.merge = Merge(blueprint)
            if not (model.tie_embeddings and self.is_first):
                self._add_vocabulary(EMBEDDING if model.tie_embeddings else HEAD)

    def _add_vocabulary(self, name: str) -> None:
        blueprint = self.blueprint
        vocabulary = Vocabulary(name, blueprint.vocab_size, blueprint.model.width, blueprint.group)
        vocabulary.is_tied = blueprint.model.tie_embeddings and not (self.is_first and self.is_last)
        vocabulary.is_copy = vocabulary.is_tied and self.is_last
        self.vocabularies.append(vocabulary)

    def _embed(self, tokens: Tensor) -> Tensor:
        vectors, model = at_least_fp32(self.vocabularies[0](tokens)), self.blueprint.model
        # DyT cannot lift a small embedding to unit size as a norm does.
        return vectors * (model.width**0.5 + self.embedding_scale()) if model.norm == "dyt" else vectors

    def forward(self, *streams: Tensor, tokens: Tensor, targets: Tensor | None = None) -> Tensor | Streams:
        """`tokens` and `targets` are [batch, seq]; streams are [batch * seq, width].

        A stage before the last returns its streams. The last returns the loss summed over the targets, or
        without targets the logits of this rank's share of the padded vocabulary.
        """
        blueprint = self.blueprint
        positions = Positions.of(tokens, blueprint, next(self.parameters()).dtype)
        if self.is_first:
            streams = self.start(tokens)
        for block in self.blocks:
            streams = call_block(block, blueprint.recompute, positions, *streams)
        if not self.is_last:
            return tuple(at_least_fp32(stream).contiguous() for stream in streams)
        result = self.finish(streams, targets)
        return result.unflatten(0, tokens.shape) if targets is None else result

    def start(self, tokens: Tensor) -> Streams:
        """What the first block reads. Cached decoding and block dropping walk the blocks themselves."""
        return self.blueprint.scheme.start(self._embed(tokens.flatten()))

    def finish(self, streams: Streams, targets: Tensor | None = None) -> Tensor:
        """From the last block's streams to the summed loss, or without targets to a row of logits each."""
        logits = self.vocabularies[-1](self.merge(*streams))
        if targets is None:
            return at_least_fp32(logits)
        return summed_loss(logits, targets.flatten(), self.blueprint.group)
