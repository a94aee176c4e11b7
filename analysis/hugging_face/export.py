"""Writes a run's model as plain Llama where it is one, and otherwise with its own code."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import normstack
from normstack.analysis.hugging_face.carried_code import carried_files, flat_name
from normstack.analysis.hugging_face.export_check import check_model, check_tokenizer
from normstack.analysis.hugging_face.names import ARCHITECTURE, SETTINGS, llama_gain
from normstack.analysis.hugging_face.quiet import quiet_transformers
from normstack.analysis.hugging_face.tokenizer_files import write_tokenizer
from normstack.analysis.models import load_decoder
from normstack.analysis.saved_run import SavedRun
from normstack.configs.schema import ModelConfig
from normstack.data_pipeline.tokenizer import Tokenizer
from normstack.model.language_model import LanguageModel
from normstack.model.schemes import create_scheme
from normstack.model.schemes.base import Scheme

FORMAT_VERSION = 1
WRAPPER = "normstack.analysis.hugging_face.modeling_normstack"


def export_run(run: SavedRun, tokenizer: Tokenizer | None, folder: Path, dtype: torch.dtype) -> list[str]:
    """Fills `folder` and checks it. Returns what to tell the user."""
    is_llama = all(getattr(run.model, name) == value for name, value in ARCHITECTURE.items())
    eos_id = tokenizer.eos_id if tokenizer else run.eos_id
    tokens = {"bos_token_id": None, "eos_token_id": eos_id, "pad_token_id": None}
    config = _shared_config(run, dtype) | tokens
    if is_llama:
        config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    else:
        scheme = create_scheme(run.model)
        config |= _own_config(run.model, scheme)
        for name, source in carried_files(WRAPPER, [type(scheme).__module__]).items():
            (folder / name).write_text(source, encoding="utf-8")
    # The pad token stays out of the model's config, where it would freeze that token's embedding.
    generation = {"eos_token_id": eos_id, "pad_token_id": eos_id}
    for name, content in (("config.json", config), ("generation_config.json", generation)):
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
    lines = ["It is a plain Llama." if is_llama else "Load it with trust_remote_code=True."]
    with quiet_transformers():
        if tokenizer:
            write_tokenizer(tokenizer, folder, run.data.seq_len)
            lines.append(check_tokenizer(tokenizer, folder))
        model = LanguageModel(load_decoder(run, "cpu", torch.float32))
        weights = folder / "model.safetensors"
        save_file(_round_for_export(model, is_llama, dtype), weights, {"format": "pt"})
        weights.chmod((folder / "config.json").stat().st_mode)  # safetensors lets only the owner read
        return [*lines, *check_model(model, folder, run.data.seq_len)]


def _shared_config(run: SavedRun, dtype: torch.dtype) -> dict[str, Any]:
    model = run.model
    sizes = dict(model, kv_heads=model.key_heads, ffn_width=model.inner_width)
    return {theirs: sizes[ours] for ours, theirs in SETTINGS.items()} | {
        "head_dim": model.head_size,
        "hidden_act": "silu" if model.activation == "swiglu" else "gelu",
        "vocab_size": run.vocab_size,
        "max_position_embeddings": run.data.seq_len,
        "dtype": str(dtype).removeprefix("torch."),
        "normstack_export": {"format": FORMAT_VERSION, "version": normstack.__version__, "step": run.step},
    }


def _own_config(model: ModelConfig, scheme: Scheme) -> dict[str, Any]:
    derived = [name for name, member in vars(ModelConfig).items() if isinstance(member, property)]
    settings = model.model_dump(exclude=set(SETTINGS)) | {name: getattr(model, name) for name in derived}
    return {
        "model_type": "normstack",
        "architectures": ["NormstackForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{flat_name(WRAPPER)}.NormstackConfig",
            "AutoModelForCausalLM": f"{flat_name(WRAPPER)}.NormstackForCausalLM",
        },
        "normstack": settings | {"constants": scheme.constants},
    }


def _round_for_export(model: LanguageModel, is_llama: bool, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tensors to write. The model takes the same rounding, so that the check can stay strict."""
    tensors = {}
    for name, value in model.named_tensors().items():
        if is_llama and (gain := llama_gain(name)):
            tensors[gain] = (1 + value).to(dtype)
            value.copy_(tensors[gain].float() - 1)
        else:
            tensors[name] = value.to(dtype)
            value.copy_(tensors[name])
    return tensors
