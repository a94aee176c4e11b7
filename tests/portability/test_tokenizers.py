"""An exported tokenizer gives the ids that training saw."""

import argparse
import inspect
import io
import json
import random

import pytest
import tokenizers
from sentencepiece import SentencePieceTrainer
from transformers import AutoTokenizer

from normstack.analysis.hugging_face.export_check import HARD_TEXTS, check_tokenizer
from normstack.analysis.hugging_face.tokenizer_files import write_tokenizer
from normstack.configs.errors import InputError
from normstack.data_pipeline.tokenizer import HuggingFaceTokenizer, SentencePieceTokenizer, load_tokenizer
from normstack.data_pipeline.tokenizer_training import train_tokenizer

TEXT = inspect.getsource(argparse)
LINES = TEXT.splitlines(keepends=True)


def brought(**options):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=model, vocab_size=600, minloglevel=2, **options
    )
    return SentencePieceTokenizer(model.getvalue())


def with_start_token():
    model = tokenizers.ByteLevelBPETokenizer()
    model.train_from_iterator(LINES, 500, special_tokens=["<s>", "</s>"], show_progress=False)
    model.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    model.enable_truncation(5)
    return HuggingFaceTokenizer(model.to_str().encode())


KINDS = {
    "ours": lambda: train_tokenizer([line.encode() for line in LINES], 1500),
    "like_llama_2": lambda: brought(
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    ),
    "like_llama_3": with_start_token,
    "normalising_bpe": lambda: brought(model_type="bpe"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_identical(kind, tmp_path):
    ours, generator = KINDS[kind](), random.Random(0)
    write_tokenizer(ours, tmp_path, 10**6)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    parts = [" ", "  ", "\n", "\r\n", "\t", "-", "=", "self", "e", "深", "🙂", "</s>", "\u2581"]
    mixtures = ["".join(generator.choices(parts, k=30)) for _ in range(200)]
    for text in [*HARD_TEXTS, *LINES, *mixtures]:
        ids = ours.encode(text)
        assert theirs(text)["input_ids"] == ids, text
        if ours.decode(ids) == text:
            assert theirs.decode(ids) == text
    assert theirs.eos_token_id == ours.eos_id == load_tokenizer(tmp_path).eos_id


def test_a_unigram_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="--without-tokenizer"):
        write_tokenizer(brought(model_type="unigram"), tmp_path, 100)


def test_the_check_notices_an_end_token_read_from_text(tmp_path):
    ours, config = KINDS["ours"](), tmp_path / "tokenizer_config.json"
    write_tokenizer(ours, tmp_path, 100)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"split_special_tokens": False}))
    with pytest.raises(InputError, match="ids differ"):
        check_tokenizer(ours, tmp_path)
