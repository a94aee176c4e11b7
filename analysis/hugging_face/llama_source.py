"""A Hugging Face Llama's files and settings. Whatever our model cannot be exactly is refused."""

import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars
from pydantic import ValidationError

from normstack.analysis.hugging_face.names import ARCHITECTURE, SETTINGS
from normstack.analysis.hugging_face.quiet import quiet_transformers
from normstack.configs.errors import InputError, SettingError
from normstack.configs.explain import explain
from normstack.configs.schema import ModelConfig

FAMILIES = ("llama", "mistral")
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = f"{WEIGHTS}.index.json"
DESCRIPTION_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    WEIGHTS_INDEX,
)
REQUIRED = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (None, False),
    "mlp_bias": (None, False),
    "attention_dropout": (None, 0),
    "sliding_window": (None,),
    "quantization_config": (None,),
    "auto_map": (None,),
    "partial_rotary_factor": (None, 1),
    "rope_interleaved": (None, False),
    "is_causal": (None, True),
}


def fetch(source: str, revision: str | None, files: Sequence[str]) -> Path:
    """The folder that has these of the model's files, as far as they exist."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        if revision:
            raise InputError(f"--revision: applies to the Hub, and {source} is a folder.")
        return folder
    if folder.exists() or source.startswith((".", "/", "~")) or source.count("/") != 1:
        raise InputError(f"{source} is neither a folder nor a name on the Hub, such as owner/model.")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    (enable_progress_bars if sys.stderr.isatty() else disable_progress_bars)()
    try:
        return Path(snapshot_download(source, revision=revision, allow_patterns=list(files)))
    except Exception as error:  # its errors and its HTTP library's share no other base
        reason = " ".join(str(error).split())
        raise InputError(f"{source} is not a folder, and the Hub did not give it: {reason}") from None


def read_config(folder: Path) -> tuple[ModelConfig, Any]:
    """Our settings, and transformers' config with its defaults filled in."""
    path = folder / "config.json"
    written = _read_json(path)
    if (family := written.get("model_type")) not in FAMILIES:
        raise InputError(f"{path}: model_type is {family!r}; normstack imports {' and '.join(FAMILIES)}.")
    try:
        with quiet_transformers():
            from transformers import AutoConfig

            config: Any = AutoConfig.for_model(**written)
    except Exception as error:  # its validation raises many kinds
        raise InputError(f"{path}: transformers refuses it: {' '.join(str(error).split())}") from None
    rope = dict(config.rope_parameters)
    values = config.to_dict() | {"rope_theta": rope.pop("rope_theta")}
    foreign = [
        f"{key}={values[key]!r}" for key, allowed in REQUIRED.items() if values.get(key) not in allowed
    ]
    if rope.get("rope_type") != "default" or rope.get("partial_rotary_factor", 1) != 1:
        foreign.append(f"RoPE scaling {rope}")
    if config.head_dim not in (None, config.hidden_size / config.num_attention_heads):
        foreign.append(f"head_dim={config.head_dim}, which is not hidden_size / num_attention_heads")
    if foreign:
        raise InputError(f"{path}: normstack's model cannot represent {'; '.join(foreign)}.")
    try:
        settings = ARCHITECTURE | {ours: values[theirs] for ours, theirs in SETTINGS.items()}
        return ModelConfig.model_validate(settings), config
    except (ValidationError, SettingError) as error:
        problem = explain(error) if isinstance(error, ValidationError) else error
        raise InputError(f"{path}: normstack's model cannot take these sizes: {problem}") from None


def weight_files(folder: Path) -> list[str]:
    index = folder / WEIGHTS_INDEX
    if not index.exists() or (folder / WEIGHTS).exists():
        return [WEIGHTS]
    names = _read_json(index).get("weight_map")
    if not isinstance(names, dict) or any(Path(str(name)).name != name for name in names.values()):
        raise InputError(f"{index}: its weight_map must name files in the same folder.")
    return sorted(set(names.values()))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"{path} is not a JSON object.") from None
