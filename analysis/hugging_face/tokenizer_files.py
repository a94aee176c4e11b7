"""A run's tokenizer as the `tokenizer.json` that gives the same ids."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, decoders, models, normalizers

from normstack.configs.errors import InputError
from normstack.data_pipeline.tokenizer import CONFIG_NAME, HuggingFaceTokenizer, Tokenizer
from normstack.data_pipeline.word_cache import SPACE_MARK, word_encoder

Kind = ModelProto.SentencePiece


def write_tokenizer(tokenizer: Tokenizer, folder: Path, context: int) -> None:
    tokenizer.save(folder)  # llama.cpp reads a SentencePiece model, and so does `normstack import`
    if isinstance(tokenizer, HuggingFaceTokenizer):
        content = _without_additions(tokenizer.content)
    else:
        content = _from_sentencepiece(tokenizer).to_str().encode()
    (folder / HuggingFaceTokenizer.file_name).write_bytes(content)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": tokenizer.eos_token,
        "pad_token": tokenizer.eos_token,
        "padding_side": "left",
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context,
    }
    (folder / CONFIG_NAME).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _without_additions(content: bytes) -> bytes:
    """Training saw no start token, padding or dropout. A file without them keeps its bytes, and its hash."""
    original, spec = (json.loads(content) for _ in range(2))
    if tokenizers.Tokenizer.from_str(json.dumps(spec)).num_special_tokens_to_add(False):
        spec["post_processor"] = None
    for section, key in ((spec, "truncation"), (spec, "padding"), (spec["model"], "dropout")):
        if section.get(key):
            section[key] = None
    return content if spec == original and content.startswith(b"{") else json.dumps(spec).encode()


def _from_sentencepiece(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    proto = ModelProto.FromString(tokenizer.content)
    if (
        proto.trainer_spec.model_type != TrainerSpec.BPE
    ):  # the libraries break a unigram model's ties differently
        raise InputError(
            "Only SentencePiece's BPE models give the same ids in transformers, and this is another kind. "
            "Pass --without-tokenizer to export the model alone."
        )
    spec, falls_back = proto.normalizer_spec, proto.trainer_spec.byte_fallback
    # With real spaces in the pieces, a literal U+2581 falls back to its bytes, as in our word encoder.
    pieces = [piece.piece.replace(SPACE_MARK, " ") for piece in proto.pieces]
    kinds = [piece.type for piece in proto.pieces]
    unknown = kinds.index(Kind.UNKNOWN)
    scores = {
        text: piece.score
        for text, piece in zip(pieces, proto.pieces, strict=True)
        if piece.type == Kind.NORMAL
    }
    ids = {text: number for number, text in enumerate(pieces)}
    model = models.BPE(
        ids, _merges(scores), unk_token=pieces[unknown], fuse_unk=True, byte_fallback=falls_back
    )
    steps: list[Any] = (
        [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    )
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if word_encoder(tokenizer.content, tokenizer.dtype) is None:
        steps.append(normalizers.Replace(SPACE_MARK, " "))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    converted = tokenizers.Tokenizer(model)
    converted.normalizer = normalizers.Sequence(steps)
    strip = [decoders.Strip(" ", left=1)] if spec.add_dummy_prefix else []
    converted.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), *strip])
    converted.add_tokens(
        [
            AddedToken(text, special=kind != Kind.USER_DEFINED, normalized=False)
            for text, kind in zip(pieces, kinds, strict=True)
            if kind in (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        ]
    )
    return converted


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best piece, so every cut of a piece is a merge."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]
