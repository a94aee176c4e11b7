"""Measures `prepare` against SentencePiece's bare batch encoder, and the loader.

python -m normstack.data_pipeline.benchmark CORPUS.jsonl TOKENIZER.model [--workers N]
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import typer
from sentencepiece import SentencePieceProcessor

from normstack.configs.schema import DataConfig
from normstack.data_pipeline.corpus import open_corpus
from normstack.data_pipeline.samples import Samples
from normstack.data_pipeline.workers import usable_cores

BARE_BATCH = 1000
LOADER_BATCH, LOADER_BATCHES, LATE_SAMPLE = 8, 5000, 10**12


def rates(amount: float, work: Callable[[], object]) -> tuple[float, float]:
    """Per second of wall time, and of CPU time over all threads and child processes."""
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    work()
    return amount / (time.perf_counter() - wall), amount / (sum(os.times()[:4]) - cpu)


def encode_bare(model: SentencePieceProcessor, texts: list[str], threads: int) -> None:
    for first in range(0, len(texts), BARE_BATCH):
        model.encode(texts[first : first + BARE_BATCH], num_threads=threads)


def read_samples(samples: Samples) -> None:
    for batch in range(LOADER_BATCHES):
        samples.read(LATE_SAMPLE + batch * LOADER_BATCH, LOADER_BATCH)


def main(corpus: Path, tokenizer: Path, workers: int = usable_cores(), rounds: int = 3) -> None:
    """The bare encoder gets its texts in memory; `prepare` is timed from process start to exit."""
    with corpus.open("rb") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    model = SentencePieceProcessor(str(tokenizer))
    command = [sys.executable, "-m", "normstack", "prepare", str(corpus), f"--tokenizer={tokenizer}"]
    with TemporaryDirectory() as scratch:
        bare, ours = [], []
        for number in range(rounds):
            out = Path(scratch, str(number))
            arguments = [*command, f"--workers={workers}", f"--out={out}"]
            bare.append(rates(megabytes, partial(encode_bare, model, texts, workers)))
            ours.append(rates(megabytes, partial(subprocess.check_output, arguments)))
        print(f"{megabytes:,.0f} MB of text, {workers} workers, medians of {rounds} rounds")
        for column, unit in enumerate(("MB/s", "MB per CPU second")):
            theirs, mine = (median(both[column] for both in side) for side in (bare, ours))
            print(f"{unit}: bare encoder {theirs:.1f}, prepare {mine:.1f}, ratio {mine / theirs:.2f}")
        for seq_len in (64, 2048):
            data = DataConfig.model_validate({"sources": str(out), "seq_len": seq_len})
            samples = Samples(open_corpus(data), seq_len, seed=0, split="train")
            wall, _ = rates(seq_len * LOADER_BATCH * LOADER_BATCHES, partial(read_samples, samples))
            print(f"loader at seq_len {seq_len}: {wall / 1e6:.1f}M tokens/s")


if __name__ == "__main__":
    typer.run(main)
