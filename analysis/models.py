"""Whole models in one process, from a config or from a checkpoint of any layout. Needs no process group."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from normstack.analysis.saved_run import SavedRun, open_run
from normstack.configs.errors import InputError, SettingError
from normstack.configs.loader import open_config
from normstack.data_pipeline.corpus import open_corpus
from normstack.data_pipeline.tokenizer import Tokenizer
from normstack.model.blueprint import Blueprint, norm_kernel
from normstack.model.decoder import Decoder
from normstack.model.initial_weights import initialised_decoder
from normstack.model.language_model import LanguageModel
from normstack.model.schemes import check_scheme, create_scheme
from normstack.parallel.checkpoint_tensors import TensorReader
from normstack.parallel.layers import weighted_modules

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class LoadedRun:
    model: LanguageModel
    saved: SavedRun

    @property
    def step(self) -> int:
        return self.saved.step

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.saved.tokenizer()


def build_model(
    config: StrPath,
    *overrides: str,
    vocab_size: int | None = None,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
) -> LanguageModel:
    """The model of a preset or YAML file, with the weights that `normstack train` would draw for it."""
    with open_config(os.fspath(config), overrides) as settings:
        check_scheme(settings.model, settings.plugins)
        if settings.run.start_from:
            raise SettingError(
                "run.start_from", "build_model draws new weights. Use load_run for saved ones."
            )
        data, eos_id = settings.data, settings.data.eos_id
        vocab_size = vocab_size or data.vocab_size
        if vocab_size is None or (data.mask_documents and eos_id is None):
            corpus = open_corpus(data)
            vocab_size, eos_id = vocab_size or corpus.vocab_size, corpus.eos_id
    blueprint = Blueprint(
        settings.model,
        create_scheme(settings.model),
        vocab_size,
        add_norm=norm_kernel(settings.train.is_fused_on(_is_gpu(device))),
        recompute=settings.train.recompute,
        document_end=eos_id if data.mask_documents else None,
    )
    return LanguageModel(initialised_decoder(blueprint, settings.run.seed)).to(device, dtype)


def load_run(
    run: StrPath,
    *,
    plugins: Sequence[StrPath] = (),
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
) -> LoadedRun:
    """A run's newest checkpoint, or the one named. No code runs from it but the `plugins` given here."""
    saved = open_run(Path(run), [os.fspath(plugin) for plugin in plugins])
    return LoadedRun(LanguageModel(load_decoder(saved, device, dtype)), saved)


def load_decoder(run: SavedRun, device: str | torch.device, dtype: torch.dtype) -> Decoder:
    blueprint = Blueprint(
        run.model,
        create_scheme(run.model),
        run.vocab_size,
        add_norm=norm_kernel(_is_gpu(device)),
        document_end=run.eos_id if run.data.mask_documents else None,
    )
    with torch.device("meta"):
        decoder = Decoder(blueprint)
    reader, modules = TensorReader(run.checkpoint), weighted_modules(decoder)
    if unused := set(reader.index) - {piece.name for module in modules for piece in module.pieces}:
        raise InputError(
            f"{run.checkpoint} holds {min(unused)}, which the scheme '{run.model.scheme}' does not use. "
            "Pass the plug-in as it was in training."
        )
    for module in modules:
        module.weight = torch.nn.Parameter(reader.value_of(module, "weight").to(device, dtype))
    return decoder


def _is_gpu(device: str | torch.device) -> bool:
    return torch.device(device).type == "cuda"
