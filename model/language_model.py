"""A whole model in one process, for people with their own loop."""

from torch import Tensor, nn

from normstack.model.decoder import Decoder
from normstack.parallel.layers import IGNORED_TARGET, weighted_modules


class LanguageModel(nn.Module):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder, self.vocab_size = decoder, decoder.blueprint.vocab_size

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """Logits for [batch, seq] tokens; or with targets the mean loss over those that are not -1."""
        if targets is None:
            return self.decoder(tokens=tokens)[..., : self.vocab_size]
        return self.decoder(tokens=tokens, targets=targets) / (targets != IGNORED_TARGET).sum()

    def named_tensors(self) -> dict[str, Tensor]:
        """Views of the weights, unfused and unpadded, under their names in a checkpoint."""
        return {
            piece.name: piece.of_local(module.weight.detach())
            for module in weighted_modules(self)
            for piece in module.pieces
        }
