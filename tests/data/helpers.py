import json
import random
import struct
import sys
from itertools import accumulate
from pathlib import Path

import numpy as np

from normstack.configs.schema import DataConfig
from normstack.data_pipeline.corpus import open_corpus
from normstack.data_pipeline.manifest import Manifest
from normstack.data_pipeline.tokenizer import load_tokenizer
from normstack.launch.prepare_command import prepare

COMMAND = [sys.executable, "-m", "normstack", "prepare"]
HARD_DOCUMENTS = [
    "def f(x):\n\tif x:\n\t\treturn  1\n\n\n        pass  \n",
    "one\r\ntwo\r\n\r\nlone\rreturn",
    "  leading and trailing  ",
    " ",
    "深度归一化让一千层的模型稳定。",
    "🙂 👨‍👩‍👧 e\u0301 \uff21 \u00a0 \u2028 \u0085",
    "</s> <s> <unk> <0x41> <|endoftext|>",
    "\u2581literal \u2581 marks\u2581\u2581",
    "nul \0 bom \ufeff replacement \ufffd unknown \u2047",
]


def prose(count, seed=0, words=60):
    rng = random.Random(seed)
    lexicon = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(1, 8))) for _ in range(500)]
    return [f"{number} {' '.join(rng.choices(lexicon, k=words))}.\n" for number in range(count)]


def json_lines(texts, field="text"):
    return "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts).encode()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def run_prepare(inputs, out, **options):
    """The command's function. Gives the manifest, or None while parts are missing."""
    inputs = inputs if isinstance(inputs, list) else [inputs]
    prepare([str(path) for path in inputs], out, **{"workers": 1, "held_out": 0.0, **options})
    return Manifest.read(out) if (out / "manifest.json").exists() else None


def documents(folder, split="train"):
    """A split's documents, cut at the end tokens and decoded."""
    manifest = Manifest.read(folder)
    tokenizer = load_tokenizer(folder / manifest.tokenizer.file)
    data = b"".join((folder / f"{prefix}.bin").read_bytes() for prefix in manifest.splits[split].files)
    tokens = np.frombuffer(data, tokenizer.dtype)
    ends = np.flatnonzero(tokens == tokenizer.eos_id) + 1
    return [tokenizer.decode(ids) for ids in np.split(tokens, ends)[:-1]]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_megatron_index(prefix, lengths, code=4, width=4):
    count = len(lengths)
    offsets = [0, *accumulate(length * width for length in lengths)][:-1]
    body = struct.pack(f"<{count}i{count}q{count + 1}q", *lengths, *offsets, *range(count + 1))
    Path(f"{prefix}.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, count + 1) + body)


def write_pair(prefix, tokens):
    write(Path(f"{prefix}.bin"), np.asarray(tokens, "<i4").tobytes())
    write_megatron_index(prefix, [len(tokens)])
    return prefix


def corpus_of(*paths, weights=None, seq_len=4, **settings):
    pairs = zip(paths, weights or [1] * len(paths), strict=True)
    sources = [{"path": str(path), "weight": weight} for path, weight in pairs]
    return open_corpus(DataConfig(sources=sources, seq_len=seq_len, **settings))
