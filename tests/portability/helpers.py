"""Saved runs with random weights, their exports, and the examples in the docs."""

import re
import shlex
from pathlib import Path

import torch

import normstack
from normstack.analysis.hugging_face.export import export_run
from normstack.analysis.saved_run import open_run
from normstack.configs.schema import Config
from normstack.data_pipeline.corpus import open_corpus
from normstack.data_pipeline.tokenizer import load_tokenizer
from normstack.model.blueprint import Blueprint
from normstack.model.decoder import Decoder
from normstack.model.schemes import create_scheme, scheme_names
from normstack.parallel.checkpoint_folder import commit
from normstack.parallel.checkpoint_tensors import build_index, write_pieces
from normstack.parallel.layers import weighted_modules
from normstack.training.continuation import describe_run

SEQ_LEN = 16
SMALL = {"layers": 4, "width": 16, "heads": 4, "kv_heads": 2, "ffn_width": 24, "rope_theta": 50}
VARIANTS = {name: {"scheme": name} for name in scheme_names()} | {
    "llama_tied": {"scheme": "pre", "tie_embeddings": True, "norm_eps": 1e-2},
    "layernorm": {"scheme": "pre", "norm": "layernorm"},
    "dyt_tied": {"scheme": "pre", "norm": "dyt", "tie_embeddings": True},
    "gelu": {"scheme": "pre", "activation": "gelu"},
    "qk_norm": {"scheme": "pre", "qk_norm": True},
    "constants": {"scheme": "deepnorm", "constants": {"alpha": 3}, "norm_eps": 1e-2},
}
PLAIN_LLAMAS = ("pre", "llama_tied")

# Attends twice, has no norm at all, and builds on a built-in scheme.
PLUGIN = """
import math

import normstack.model.schemes.base as base
from normstack.model.schemes.pre import PreNorm


@base.register("twice")
class Twice(PreNorm):
    def block(self, ops, index, streams):
        (x,) = streams
        x = x + ops.attention(x + ops.attention(x)) / math.sqrt(index + 1)
        return (x + ops.ffn(x.tanh()),)

    def merge(self, ops, streams):
        return streams[0].tanh()
"""


def save_run(folder, corpus, step=7, plugins=(), mask_documents=False, **model):
    """No gain is 1 and no branch is negligible, so that a lost or misplaced one shows."""
    data = {"sources": str(corpus), "seq_len": SEQ_LEN, "mask_documents": mask_documents}
    config = Config(run={"dir": folder}, model=SMALL | model, data=data, plugins=list(plugins))
    opened = open_corpus(config.data)
    scheme_names(plugins)
    decoder = Decoder(Blueprint(config.model, create_scheme(config.model), opened.vocab_size))
    generator = torch.Generator().manual_seed(step)
    pieces = {
        piece: {"weight": 0.3 * torch.randn(piece.shape, generator=generator)}
        for module in weighted_modules(decoder)
        for piece in module.pieces
    }
    draft = folder / "checkpoints" / "draft"
    file = write_pieces(draft, 0, pieces)
    about = {"step": step, **describe_run(config, opened)}
    commit(draft, draft.with_name(f"step-{step}"), about, {file.name: file.checksum}, build_index([file]))
    load_tokenizer(corpus).save(folder)
    return folder


def export(run, dtype=torch.float32, plugins=()):
    """In this process, which saves importing transformers for each."""
    saved, out = open_run(run, plugins), run.with_name(f"{run.name}-hf")
    out.mkdir()
    export_run(saved, saved.tokenizer(), out, dtype)
    return out


def model_of(run, **options):
    return normstack.load_run(run, **options).model.requires_grad_(False)


def random_tokens(batch=2, length=12):
    return torch.randint(3, 300, (batch, length), generator=torch.Generator().manual_seed(1))


def examples(page, language):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def example_commands(page, program="normstack"):
    lines = "".join(examples(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(f"{program} ")]
