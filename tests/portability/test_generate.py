"""The KV cache, sampling and streaming."""

from itertools import islice

import pytest
import torch
import transformers

from normstack.analysis.generation import Sampling, generate_tokens, stream_text
from normstack.data_pipeline.tokenizer import HARD_TEXT, load_tokenizer
from normstack.model.decoding import KeyValueCache, continue_logits
from tests import commands
from tests.portability.helpers import VARIANTS, model_of, random_tokens


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_and_padded_logits_are_those_of_training(save, variant, padding):
    model, tokens = model_of(save(**VARIANTS[variant]), dtype=torch.float64), random_tokens()
    is_text = torch.arange(12) >= torch.tensor([[padding], [0]])
    cache = KeyValueCache()
    parts = [
        continue_logits(model.decoder, tokens[:, first:end], cache, is_text[:, :end] if padding else None)
        for first, end in ((0, 4), (4, 5), (5, 6), (6, 11), (11, 12))
    ]
    found = torch.cat(parts, 1)
    assert found.isfinite().all()
    torch.testing.assert_close(found[0, padding:], model(tokens[:1, padding:])[0], rtol=0, atol=1e-10)
    torch.testing.assert_close(found[1], model(tokens)[1], rtol=0, atol=1e-10)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6), (9, 0.8), (500, 0.0)])
def test_sampling_means_what_it_does_in_transformers(top_k, top_p):
    logits, earlier = 2 * torch.randn(50, generator=torch.Generator().manual_seed(0)), [*range(20), 3]
    steps = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(top_k or 50),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    expected = steps(torch.tensor([earlier]), logits[None].double())[0].softmax(0)
    torch.testing.assert_close(Sampling(0.7, top_k, top_p, 1.3).probabilities(logits, earlier), expected)


@pytest.mark.parametrize(("prompt", "mask_documents"), [([270, 280], False), ([], False), ([], True)])
def test_greedy_tokens_are_the_likeliest_without_a_cache(save, prompt, mask_documents):
    run = save(mask_documents=mask_documents)
    model, tokenizer = model_of(run), load_tokenizer(run)
    found = list(islice(generate_tokens(model.decoder, tokenizer, prompt, Sampling(0), None), 20))
    text = torch.tensor([[*(prompt or [tokenizer.eos_id]), *found]])
    assert model(text[:, :-1])[0, -20:].argmax(-1).tolist() == found


def test_generation_ends_with_the_document(save):
    run = save()
    model, tokenizer = model_of(run), load_tokenizer(run)
    first, *rest = islice(generate_tokens(model.decoder, tokenizer, [270], Sampling(), 0), 3)
    tokenizer.eos_id = rest[0]
    assert list(generate_tokens(model.decoder, tokenizer, [270], Sampling(), 0)) == [first]


def test_streamed_text_never_splits_a_character(tiny_corpus):
    tokenizer = load_tokenizer(tiny_corpus)
    pieces = list(stream_text(tokenizer, tokenizer.encode("a "), tokenizer.encode(HARD_TEXT)))
    assert "".join(pieces) == HARD_TEXT and "🙂" in pieces


def test_a_seed_repeats_the_text(save):
    run = save()
    texts = [commands.run("generate", run, "--prompt", "ab", "--max-tokens", 9, "--seed", n) for n in "112"]
    assert texts[0] == texts[1] != texts[2] and texts[0].startswith("ab")
    assert "--temperature" in commands.run("generate", run, "--temperature", "nan", status=2)
