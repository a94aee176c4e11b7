import io
import json
import random

import pytest
import tokenizers
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from normstack.configs.errors import InputError
from normstack.data_pipeline import tokenizer_training, word_cache
from normstack.data_pipeline.tokenizer import load_tokenizer
from tests.data.helpers import HARD_DOCUMENTS, corpus_of, documents, json_lines, prose, run_prepare, write

LOSSLESS_BPE = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}
MODELS = {
    "like ours": (True, {**LOSSLESS_BPE, "add_dummy_prefix": False}),
    "like Llama's": (True, LOSSLESS_BPE),
    "with symbols": (True, {**LOSSLESS_BPE, "user_defined_symbols": ["\n", "\u2581\u2581\u2581", "ta"]}),
    "mixing scripts": (True, {**LOSSLESS_BPE, "split_by_unicode_script": False}),
    "across words": (False, {**LOSSLESS_BPE, "user_defined_symbols": ["t\u2581"]}),
    "space last": (False, {**LOSSLESS_BPE, "treat_whitespace_as_suffix": True}),
    "normalising": (False, {**LOSSLESS_BPE, "normalization_rule_name": "nmt_nfkc"}),
    "no bytes": (False, {**LOSSLESS_BPE, "byte_fallback": False}),
    "unigram": (False, {**LOSSLESS_BPE, "model_type": "unigram"}),
}


def noise(count, seed):
    rng = random.Random(seed)
    atoms = [*"aaettt    \n\t\r\0.1é]^-深🙂\u00a0\uff21", "    ", "</s>", "<0x20>"]
    return ["".join(rng.choices(atoms, k=rng.randrange(80))) for _ in range(count)]


def sentencepiece_file(path, **settings):
    model = io.BytesIO()
    texts = iter(noise(300, seed=0))
    SentencePieceTrainer.train(
        sentence_iterator=texts,
        model_writer=model,
        vocab_size=400,
        hard_vocab_limit=False,
        minloglevel=2,
        **settings,
    )
    return write(path, model.getvalue())


def hugging_face_file(path, specials=("<|endoftext|>",), filler=0):
    """Byte-level BPE with settings left over from fine-tuning. Its real tokens follow `filler` others."""
    names = [*(f"filler{n}" for n in range(filler)), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {name: number for number, name in enumerate([*names, "on"])}
    model = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("o", "n")], dropout=0.9))
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    model.add_special_tokens(list(specials))
    model.enable_truncation(4)
    model.enable_padding(length=50)
    return write(path, model.to_str().encode())


@pytest.mark.parametrize("name", MODELS)
def test_ids_are_sentencepieces_own(name, tmp_path, monkeypatch):
    monkeypatch.setattr(word_cache, "MAX_WORDS", 100)
    is_cached, settings = MODELS[name]
    file = sentencepiece_file(tmp_path / "a.model", **settings)
    assert (word_cache.word_encoder(file.read_bytes(), "<u2") is not None) == is_cached
    ours, theirs = load_tokenizer(file), SentencePieceProcessor(str(file))
    texts = noise(1000, seed=1)
    assert [ours.encode(text) for text in texts] == theirs.encode(texts)


def test_the_word_cache_is_used_and_bounded(tokenizer_file, monkeypatch):
    monkeypatch.setattr(word_cache, "MAX_WORDS", 100)
    tokenizer = load_tokenizer(tokenizer_file)
    tokenizer.encode("".join(prose(50)))
    assert 0 < len(tokenizer._words) <= 100


def test_a_trained_tokenizer_loses_nothing(tmp_path):
    texts = HARD_DOCUMENTS + [text for text in noise(300, seed=2) if text]
    run_prepare(write(tmp_path / "a.jsonl", json_lines(texts)), tmp_path / "out", vocab_size=400)
    assert documents(tmp_path / "out") == texts
    ours = load_tokenizer(tmp_path / "out")
    plain = SentencePieceProcessor(str(tmp_path / "out/tokenizer.model"))
    assert ours.vocab_size == 400
    assert [plain.decode(ours.encode(text)) for text in texts] == texts


def test_the_sample_covers_the_corpus_but_not_the_held_out_split(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_training, "SAMPLE_BYTES_PER_PIECE", 20)
    texts = prose(2000, words=10) + [f"{number} zyzzyva zyzzyva" for number in range(300)]
    samples = []
    train = tokenizer_training.train_tokenizer
    monkeypatch.setattr(
        "normstack.data_pipeline.prepare.train_tokenizer",
        lambda excerpts, size: samples.append(excerpts) or train(excerpts, size),
    )
    for name, ordered in {"forward": texts, "backward": texts[::-1]}.items():
        file = write(tmp_path / f"{name}.jsonl", json_lines(ordered))
        run_prepare(file, tmp_path / name, vocab_size=400, held_out=0.3)
    assert samples[0] == samples[1]
    assert sum(map(len, samples[0])) <= 20 * 400
    assert {excerpt.decode() for excerpt in samples[0]} < set(documents(tmp_path / "forward"))
    assert len(load_tokenizer(tmp_path / "forward").encode(" zyzzyva")) == 1


def test_a_vocabulary_that_does_not_suit_the_text(tmp_path, capsys):
    manifest = run_prepare(write(tmp_path / "short.txt", b"a short text"), tmp_path / "short")
    assert f"too short for 32,768 pieces; it gave {manifest.tokenizer.vocab_size}" in capsys.readouterr().err
    chinese = write(tmp_path / "zh.txt", "".join(map(chr, range(0x4E00, 0x5000))).encode())
    with pytest.raises(InputError, match="--vocab-size 300 has no room"):
        run_prepare(chinese, tmp_path / "zh", vocab_size=300)


def test_a_lossy_tokenizer_gets_a_warning(tmp_path, prepare_into, capsys):
    file = write(tmp_path / "a.txt", b"text")
    prepare_into(file, "lossless")
    assert "Warning" not in capsys.readouterr().err
    prepare_into(file, "lossy", tokenizer=sentencepiece_file(tmp_path / "default.model"))
    assert "will not decode back exactly" in capsys.readouterr().err


@pytest.mark.parametrize(("filler", "width"), [(0, 2), (2**16 - 258, 2), (2**16 - 257, 4), (70_000, 4)])
def test_hugging_face_tokenizers_and_ids_above_65535(filler, width, tmp_path, prepare_into):
    file = hugging_face_file(tmp_path / "hf/TOKENIZER.JSON", filler=filler)
    manifest = prepare_into(write(tmp_path / "a.jsonl", json_lines(HARD_DOCUMENTS)), tokenizer=file)
    assert documents(tmp_path / "out") == HARD_DOCUMENTS
    assert (tmp_path / "out/train.bin").stat().st_size == width * manifest.splits["train"].tokens
    corpus = corpus_of(tmp_path / "out")
    assert (corpus.vocab_size, corpus.eos_id) == (filler + 258, filler + 257)
    assert load_tokenizer(corpus.tokenizer_file).encode("on" * 30) == [filler + 256] * 30


def test_the_end_token_is_named_and_never_guessed_between_two(tmp_path, prepare_into):
    file = hugging_face_file(tmp_path / "hf/tokenizer.json", ("</s>", "<|endoftext|>"))
    with pytest.raises(InputError, match="--eos-token"):
        load_tokenizer(file)
    write(file.with_name("tokenizer_config.json"), json.dumps({"eos_token": {"content": "</s>"}}).encode())
    assert load_tokenizer(file).eos_id == 257
    prepare_into(write(tmp_path / "a.txt", b"some text"), tokenizer=file, eos_token="<|endoftext|>")
    assert load_tokenizer(corpus_of(tmp_path / "out").tokenizer_file).eos_id == 258


@pytest.mark.parametrize("name", ["a.model", "a.json"])
@pytest.mark.parametrize("content", [None, b"", b"{}", b"\xff junk"])
def test_a_file_that_is_no_tokenizer(name, content, tmp_path):
    if content is not None:
        write(tmp_path / name, content)
    with pytest.raises(InputError, match=f"the tokenizer .*{name}"):
        load_tokenizer(tmp_path / name)
