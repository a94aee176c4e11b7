"""Turns a Hugging Face Llama into a checkpoint without optimizer state, which any layout can start from."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from ruamel.yaml import YAML
from safetensors import SafetensorError, safe_open
from torch import Tensor

from normstack.analysis.hugging_face.llama_source import DESCRIPTION_FILES, fetch, read_config, weight_files
from normstack.analysis.hugging_face.names import llama_gain
from normstack.configs.errors import InputError
from normstack.configs.schema import DataConfig, ModelConfig
from normstack.data_pipeline.tokenizer import HuggingFaceTokenizer, Tokenizer, load_tokenizer
from normstack.model.blueprint import Blueprint
from normstack.model.decoder import EMBEDDING, HEAD, Decoder
from normstack.model.schemes import create_scheme
from normstack.parallel.checkpoint_folder import commit
from normstack.parallel.checkpoint_tensors import build_index, write_pieces
from normstack.parallel.layers import Piece, weighted_modules
from normstack.training.continuation import IMPORTED_FROM
from normstack.training.run_folder import RunFolder

START_CONFIG = "continue.yaml"
FILE_BYTES = 2**30
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def import_llama(source: str, revision: str | None, draft: Path, out: Path) -> ModelConfig:
    """Fills `draft`, which is to become `out`. Weights are fetched only if all else is in order."""
    folder = fetch(source, revision, DESCRIPTION_FILES)
    model, config = read_config(folder)
    tokenizer = _tokenizer(folder, config.vocab_size)
    names = weight_files(folder)
    files = _open_weights(fetch(source, revision, names), names)
    with torch.device("meta"):
        decoder = Decoder(Blueprint(model, create_scheme(model), config.vocab_size))
    pieces = [piece for module in weighted_modules(decoder) for piece in module.pieces]
    _check_names(source, files, pieces, model.tie_embeddings)

    data = {"seq_len": min(config.max_position_embeddings, DataConfig().seq_len)}
    settings = {"model": model.model_dump(mode="json"), "data": data}
    about = {
        "step": 0,
        IMPORTED_FROM: source,
        "config": {"plugins": [], **settings},
        "vocab_size": config.vocab_size,
        "eos_id": tokenizer.eos_id,
        "tokenizer": tokenizer.record.sha256,
    }
    checkpoint = RunFolder(draft).checkpoints / "step-0"
    unfinished = checkpoint.with_name("unfinished")
    groups = enumerate(_in_groups(source, files, pieces))
    written = [write_pieces(unfinished, number, group) for number, group in groups]
    commit(
        unfinished, checkpoint, about, {file.name: file.checksum for file in written}, build_index(written)
    )
    tokenizer.save(draft)
    start = {"run": {"start_from": str(out / checkpoint.relative_to(draft))}}
    YAML().dump(start | settings, draft / START_CONFIG)
    return model


def _tokenizer(folder: Path, vocab_size: int) -> Tokenizer:
    tokenizer, complete = load_tokenizer(folder), folder / HuggingFaceTokenizer.file_name
    if tokenizer.vocab_size != vocab_size and complete.exists():  # a SentencePiece file lacks added tokens
        tokenizer = load_tokenizer(complete)
    if tokenizer.vocab_size != vocab_size:
        raise InputError(
            f"{folder}: vocab_size is {vocab_size:,}, but the tokenizer has {tokenizer.vocab_size:,} pieces. "
            "They must be equal; transformers' resize_token_embeddings makes them so."
        )
    return tokenizer


def _open_weights(folder: Path, names: list[str]) -> dict[str, Any]:
    """The open file of each tensor."""
    files: dict[str, Any] = {}
    for path in (folder / name for name in names):
        if not path.is_file():
            raise InputError(f"{path} is missing. Only safetensors are read, since a pickle can run code.")
        try:
            file = safe_open(path, framework="pt")
        except (SafetensorError, OSError) as error:
            raise InputError(f"Cannot read {path}: {error}.") from None
        if repeated := files.keys() & file.keys():
            raise InputError(f"{path}: holds {min(repeated)}, and so does another file.")
        files |= dict.fromkeys(file.keys(), file)
    return files


def _check_names(source: str, files: dict[str, Any], pieces: list[Piece], is_tied: bool) -> None:
    needed = {llama_gain(piece.name) or piece.name for piece in pieces}
    if missing := needed - set(files):
        raise InputError(f"{source}: has no tensor {min(missing)}.")
    # Old files store RoPE's frequencies, which transformers also computes afresh.
    extra = {name for name in set(files) - needed if not name.endswith("rotary_emb.inv_freq")}
    if is_tied and HEAD in extra:
        if not torch.equal(files[HEAD].get_tensor(HEAD), files[EMBEDDING].get_tensor(EMBEDDING)):
            raise InputError(f"{source}: tie_word_embeddings is set, but {HEAD} differs from the embedding.")
        extra.remove(HEAD)
    if extra:
        raise InputError(f"{source}: normstack's model has no place for {min(extra)}.")


def _in_groups(
    source: str, files: dict[str, Any], pieces: list[Piece]
) -> Iterator[dict[Piece, dict[str, Tensor]]]:
    """A file's worth at a time. Matrices keep their type, which fp32 holds exactly."""
    group, size = {}, 0
    for piece in pieces:
        name = llama_gain(piece.name) or piece.name
        value = files[name].get_tensor(name)
        if value.shape != piece.whole_shape or value.dtype not in FLOATS:
            raise InputError(
                f"{source}: {name} is {list(value.shape)} of {value.dtype}, where its config calls for "
                f"{list(piece.whole_shape)} of fp32, bf16 or fp16."
            )
        if not value.isfinite().all():
            raise InputError(f"{source}: {name} holds values that are not finite.")
        group[piece] = {"weight": value if name == piece.name else value.float() - 1}
        size += value.nbytes
        if size >= FILE_BYTES or piece is pieces[-1]:
            yield group
            group, size = {}, 0
