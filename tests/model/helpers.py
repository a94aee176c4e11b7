"""Small models, and their tensors by checkpoint name."""

import torch

from normstack.configs.schema import ModelConfig
from normstack.model.blueprint import Blueprint
from normstack.model.initial_weights import initialised_decoder
from normstack.model.schemes import create_scheme, scheme_names
from normstack.parallel.layers import weighted_modules

SCHEMES = scheme_names()
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB_SIZE = 37
SMALL = {"layers": 4, "width": 24, "heads": 4, "ffn_width": 40}


def fresh_model(scheme, settings=None, seed=0, **blueprint):
    model = ModelConfig(**SMALL | {"scheme": scheme} | (settings or {}))
    return initialised_decoder(Blueprint(model, create_scheme(model), VOCAB_SIZE, **blueprint), seed)


def moved_model(scheme, settings=None, dtype=torch.float64, **blueprint):
    """No gain is 1 and no branch is negligible, so that a misplaced one shows."""
    decoder, generator = fresh_model(scheme, settings, **blueprint), torch.Generator().manual_seed(0)
    for weight in decoder.parameters():
        weight.data = 0.1 * torch.randn(weight.shape, generator=generator)
    return decoder.to(DEVICE, dtype)


def by_name(decoder, value=lambda weight: weight.detach()):
    return {
        piece.name: piece.of_local(value(module.weight))
        for module in weighted_modules(decoder)
        for piece in module.pieces
    }


def random_tokens(batch=2, length=7, seed=0):
    """Tokens 0 and 1 are left for padding and for the end of a document."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCAB_SIZE, (batch, length), generator=generator).to(DEVICE)


def logits_of(decoder, tokens):
    return decoder(tokens=tokens)[..., :VOCAB_SIZE]


def loss_and_gradients(decoder):
    loss = decoder(tokens=random_tokens(), targets=random_tokens(seed=1))
    loss.backward()
    return loss.detach(), by_name(decoder, lambda weight: weight.grad)


def joined(tensors):
    return torch.cat([tensor.flatten().double() for tensor in tensors.values()])


def assert_near(found, expected, limit, what=""):
    """Relative to the whole tensor's size. NaN fails."""
    assert found.shape == expected.shape, what
    miss, size = (found.double() - expected.double()).norm().item(), expected.double().norm().item()
    assert miss <= limit * size, f"{what} is off by {miss:.2e} in {size:.2e}"
