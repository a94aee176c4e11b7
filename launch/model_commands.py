"""`normstack eval`, `generate`, `export` and `import`: what is done with a saved model, in one process."""

import json
import math
import os
import sys
from enum import StrEnum
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from normstack.configs.errors import InputError

if TYPE_CHECKING:
    import torch

    from normstack.analysis.evaluation import Score
    from normstack.analysis.evaluation_data import Passage
    from normstack.analysis.saved_run import SavedRun
    from normstack.model.decoder import Decoder

EVAL_TOKENS, BLOCK_DROP_TOKENS, BATCH_TOKENS = 2**20, 2**14, 2048


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class Precision(StrEnum):
    FP32 = "fp32"
    BF16 = "bf16"

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return torch.float32 if self is Precision.FP32 else torch.bfloat16


class SplitName(StrEnum):
    VALIDATION = "validation"
    TRAIN = "train"


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a finite number.")
    return value


Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or one of its checkpoints/step-N.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")]
Plugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="FILE", help="Execute this file or module, which has the run's scheme."),
]
TokenizerFile = Annotated[
    Path | None, typer.Option("--tokenizer", metavar="FILE", help="For a run on bare Megatron files.")
]
DeviceOption = Annotated[Device, typer.Option(case_sensitive=False, help="auto takes a GPU if there is one.")]
PrecisionOption = Annotated[Precision, typer.Option(case_sensitive=False, help="Of the weights.")]


def evaluate(
    run: Run,
    data: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Prepared data. Default: the run's own.")
    ] = None,
    split: Annotated[SplitName, typer.Option(case_sensitive=False)] = SplitName.VALIDATION,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help=f"Most tokens from each source; 0 for all. Default: {EVAL_TOKENS:,}, "
            f"or {BLOCK_DROP_TOKENS:,} with --drop-blocks.",
        ),
    ] = None,
    seq_len: Annotated[
        int | None, typer.Option(min=1, max=2**20, metavar="N", help="Default: the run's data.seq_len.")
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help=f"Sequences in a pass. Default: {BATCH_TOKENS:,} tokens' worth."
        ),
    ] = None,
    drop_blocks: Annotated[
        bool, typer.Option("--drop-blocks", help="Also the loss without each block, in RUN/block_drop.json.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each source.")] = False,
    plugins: Plugins = None,
    device: DeviceOption = Device.AUTO,
    precision: PrecisionOption = Precision.FP32,
) -> None:
    """Loss, perplexity and bits per byte on held-out data."""
    from normstack.analysis.evaluation_data import open_passages
    from normstack.analysis.saved_run import open_run

    saved = open_run(run, plugins or ())
    seq_len = seq_len or saved.data.seq_len
    if tokens is None:
        tokens = BLOCK_DROP_TOKENS if drop_blocks else EVAL_TOKENS
    passages = open_passages(saved, data or (), split.value, seq_len, tokens)

    from normstack.analysis.evaluation import blended, describe_block_drop, write_block_drop

    decoder, scores = _load(saved, device, precision), []
    for passage in passages:
        scores.append(_score(decoder, passage, batch or max(1, BATCH_TOKENS // seq_len), drop_blocks))
        print(_describe(scores[-1], saved.step, split, as_json), flush=True)
    if drop_blocks:
        loss, dropped = blended(scores)
        summary = sys.stderr if as_json else sys.stdout
        print(*describe_block_drop(loss, dropped), sep="\n", file=summary)
        print(f"Wrote {write_block_drop(saved.folder, saved.step, loss, dropped)}.", file=summary)


def generate(
    run: Run,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="Default: begin a new document.")] = "",
    max_tokens: Annotated[int, typer.Option(min=1, max=2**30, metavar="N", help="Most new tokens.")] = 128,
    temperature: Annotated[
        float, typer.Option(min=0, callback=_finite, metavar="T", help="0 takes the likeliest token.")
    ] = 0.8,
    top_k: Annotated[int, typer.Option(min=0, metavar="K", help="Keep the K likeliest; 0 for all.")] = 0,
    top_p: Annotated[
        float,
        typer.Option(min=0, max=1, callback=_finite, metavar="P", help="Keep the likeliest that sum to P."),
    ] = 0.95,
    repetition_penalty: Annotated[
        float,
        typer.Option(min=1, max=100, callback=_finite, metavar="R", help="Discourage tokens already seen."),
    ] = 1.0,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, metavar="N", help="Default: a new one each time.")
    ] = None,
    tokenizer_file: TokenizerFile = None,
    plugins: Plugins = None,
    device: DeviceOption = Device.AUTO,
    precision: PrecisionOption = Precision.FP32,
) -> None:
    """Continue a prompt."""
    from normstack.analysis.saved_run import open_run

    if prompt != prompt.encode(errors="replace").decode():
        raise InputError("--prompt: is not valid UTF-8.")
    saved = open_run(run, plugins or ())
    tokenizer = saved.tokenizer(tokenizer_file)

    from normstack.analysis.generation import Sampling, generate_tokens, stream_text

    decoder, ids = _load(saved, device, precision), tokenizer.encode(prompt)
    sampling = Sampling(temperature, top_k, top_p, repetition_penalty)
    continuation = islice(generate_tokens(decoder, tokenizer, ids, sampling, seed), max_tokens)
    if len(ids) + max_tokens > saved.data.seq_len:
        note = (
            f"note: the model was trained on {saved.data.seq_len:,} tokens at a time; text past that decays."
        )
        print(note, file=sys.stderr)
    print(prompt, end="", flush=True)
    for text in stream_text(tokenizer, ids, continuation):
        print(text, end="", flush=True)
    print()


def export(
    run: Run,
    out: Out,
    precision: PrecisionOption = Precision.FP32,
    tokenizer_file: TokenizerFile = None,
    without_tokenizer: Annotated[
        bool, typer.Option("--without-tokenizer", help="Write only the model.")
    ] = False,
    plugins: Plugins = None,
) -> None:
    """Write a run's model for Hugging Face transformers, and check it."""
    from normstack.analysis.new_folder import new_folder
    from normstack.analysis.saved_run import open_run

    with new_folder(out) as draft, TemporaryDirectory() as modules:
        os.environ.setdefault("HF_MODULES_CACHE", modules)  # or each check would leave its code at home
        saved = open_run(run, plugins or ())
        tokenizer = None if without_tokenizer else saved.tokenizer(tokenizer_file)

        from normstack.analysis.hugging_face.export import export_run

        lines = export_run(saved, tokenizer, draft, precision.dtype)
    print(f"Exported step {saved.step} to {out}.", *lines, sep="\n  ")


def import_model(
    source: Annotated[
        str, typer.Argument(metavar="MODEL", help="A folder, or a name on the Hugging Face Hub.")
    ],
    out: Out,
    revision: Annotated[
        str | None, typer.Option(metavar="NAME", help="A branch, tag or commit on the Hub.")
    ] = None,
) -> None:
    """Turn Hugging Face Llama weights into a checkpoint to train from."""
    from normstack.analysis.hugging_face.llama_source import fetch
    from normstack.analysis.new_folder import new_folder

    with new_folder(out) as draft:
        fetch(source, revision, ["config.json"])  # a wrong name is refused before the slow imports

        from normstack.analysis.hugging_face.importing import START_CONFIG, import_llama

        model = import_llama(source, revision, draft, out.expanduser().absolute())
    print(f"Imported {model.layers} blocks of width {model.width} to {out}. To train from them:")
    print(f"  normstack prepare INPUT... --tokenizer {out} --out DATA")
    print(f"  normstack train {out / START_CONFIG} data.sources=DATA run.dir=RUN")


def _load(saved: "SavedRun", device: Device, precision: Precision) -> "Decoder":
    import torch

    from normstack.analysis.models import load_decoder

    on_gpu = device is not Device.CPU and torch.cuda.is_available()
    if device is Device.CUDA and not on_gpu:
        raise InputError("--device: torch finds no GPU here. Pass --device cpu.")
    return load_decoder(saved, "cuda" if on_gpu else "cpu", precision.dtype)


def _score(decoder: "Decoder", passage: "Passage", batch: int, drop_blocks: bool) -> "Score":
    from rich.console import Console
    from rich.progress import Progress

    from normstack.analysis.evaluation import running_scores

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("evaluating", total=passage.tokens)
        for done, score in running_scores(decoder, passage, batch, drop_blocks):
            bar.update(task, completed=done, description=f"loss {score.loss:.4f}")
    return score


def _describe(score: "Score", step: int, split: str, as_json: bool) -> str:
    passage, bits = score.passage, score.bits_per_byte
    if as_json:
        about = {"source": passage.name, "split": split, "step": step, "tokens": passage.tokens}
        return json.dumps(about | {"loss": score.loss, "perplexity": score.perplexity, "bits_per_byte": bits})
    share = "all" if passage.tokens == passage.stream.tokens else f"{passage.tokens:,} of"
    return (
        f"step {step} on {share} {passage.stream.tokens:,} {split} tokens of {passage.name}\n"
        f"  loss {score.loss:.4f}  perplexity {score.perplexity:,.2f}"
        + ("" if bits is None else f"  bits per byte {bits:.4f}")
    )
