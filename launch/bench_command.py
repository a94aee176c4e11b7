"""`normstack bench step`, `norms` and `plot`."""

import itertools
import json
import multiprocessing
import re
from collections.abc import Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from normstack.configs.errors import ExitStatus, InputError, suggest
from normstack.launch.arguments import ConfigArgument, Overrides, checked_config
from normstack.launch.plan_command import ASSUMED_VOCABULARY

if TYPE_CHECKING:
    from normstack.configs.schema import Config
    from normstack.parallel.world import World

bench = typer.Typer(no_args_is_help=True, help="Time the training step or the norms.", rich_markup_mode=None)

PACKAGES = {"titan": "torchtitan", "hf": "transformers", "torchscale": "torchscale", "mcore": "megatron"}
PEER_OPTIONS = {
    "titan": {"graph", "fp8"},
    "hf": {"graph", "liger"},
    "torchscale": {"graph"},
    "mcore": {"graph"},
}
STEP_TOKENS = 65_536
GPU_SHAPES = ["32768x256", "8192x768", "16384x2048", "8192x8192", "8192x1000"]
Save = Annotated[Path | None, typer.Option(metavar="FILE", help="Append each row to this JSON Lines file.")]


@bench.command()
def step(
    source: ConfigArgument,
    overrides: Overrides = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Run each value, as in model.scheme=pre,keel. May be repeated."),
    ] = None,
    peer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Also run titan, hf, torchscale or mcore, with +graph, +fp8 or +liger."
        ),
    ] = None,
    steps: Annotated[
        int, typer.Option(min=1, max=10**4, metavar="N", help="Timed steps, after one to warm up.")
    ] = 3,
    trace: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a profiler trace of each row.")
    ] = None,
    save: Save = None,
) -> None:
    """Tokens per second of the training step on one device, on random tokens."""
    from normstack.configs.layout import plan_layout
    from normstack.data_pipeline.corpus import open_corpus

    stacks = ["normstack", *map(_checked_peer, peer or ())]
    axes = [
        [f"{key}={value}" for value in values.split(",")]
        for key, _, values in (a.partition("=") for a in vary or ())
    ]
    cases = []
    for varied in itertools.product(*axes):
        settings = [
            "parallel.tensor=1",
            "parallel.sequence=false",
            *(overrides or ()),
            *varied,
            f"train.steps={steps + 1}",
        ]
        with checked_config(source, settings) as config:
            train, data = config.train, config.data
            data.vocab_size = data.vocab_size or (
                open_corpus(data).vocab_size if data.sources else ASSUMED_VOCABULARY
            )
            sequences = min(train.global_batch, STEP_TOKENS // data.seq_len)
            train.global_batch = max(1, sequences // train.micro_batch) * train.micro_batch
            plan_layout(config, 1)
        cases += [(stack, " ".join(varied), config) for stack in stacks]
    _report(_measure_each(cases, trace), save)


@bench.command()
def norms(
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="ROWSxWIDTH", help="Default: five on a GPU, 4096x768 on a CPU."),
    ] = None,
    save: Save = None,
) -> None:
    """Time and accuracy of RMSNorm and LayerNorm, forward and backward, in fp32, bf16 and fp16."""
    for text in shape or ():
        if not re.fullmatch(r"[1-9]\d{0,6}[xX][1-9]\d{0,4}", text):
            raise InputError(f"--shape: '{text}' should be rows and width, as in 8192x768.")
    import torch

    from normstack.analysis.bench.norms import measure_norms

    texts = shape or (GPU_SHAPES if torch.cuda.is_available() else ["4096x768"])
    shapes = [(int(rows), int(width)) for rows, width in (text.lower().split("x") for text in texts)]
    _report(measure_norms(shapes, [torch.float32, torch.bfloat16, torch.float16]), save)


@bench.command()
def plot(
    saved: Annotated[
        Path, typer.Argument(metavar="FILE", exists=True, dir_okay=False, help="From `bench step --save`.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .pdf or .svg file.")],
) -> None:
    """Draw each stack's throughput against depth."""
    from normstack.analysis.bench.plot import best_rates, plot_rates
    from normstack.training.lines import read_lines

    if out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--out: {out} should end in .png, .pdf or .svg.")
    if not (lines := best_rates(row for row in read_lines(saved) if isinstance(row, dict))):
        raise InputError(f"{saved} holds no measured row of `normstack bench step --save`.")
    out.parent.mkdir(parents=True, exist_ok=True)
    plot_rates(lines, out)


def _checked_peer(stack: str) -> str:
    name, *options = stack.lower().split("+")
    if name not in PACKAGES:
        raise InputError(f"--peer: '{name}' is not known. {suggest(name, PACKAGES)}")
    for option in set(options) - PEER_OPTIONS[name]:
        raise InputError(f"--peer: {name} has no +{option}. {suggest(option, PEER_OPTIONS[name])}")
    if not find_spec(PACKAGES[name]):
        raise InputError(f"--peer: {name} needs `pip install {PACKAGES[name]}`.")
    return stack.lower()


def _measure_each(cases: list[tuple[str, str, "Config"]], trace: Path | None) -> Iterator[dict[str, Any]]:
    """Each in a new process, so that none inherits another's memory, caches or failure."""
    from normstack.launch.ranks import run_ranks

    if trace:
        trace.mkdir(parents=True, exist_ok=True)
    for number, (stack, varied, config) in enumerate(cases, start=1):
        with TemporaryDirectory(prefix="normstack-") as scratch:
            config.run.dir, config.run.start_from = Path(scratch), None
            work = partial(_measure, stack, trace and trace / f"{number}-{stack}.json")
            process = multiprocessing.get_context("spawn").Process(target=run_ranks, args=(config, 1, work))
            process.start()
            process.join()
            result = config.run.dir / "result.json"
            figures = json.loads(result.read_text()) if result.exists() else {"failed": "see the error above"}
        shape = f"{config.model.layers}x{config.model.width}"
        yield {
            "stack": stack,
            "shape": shape,
            "micro_batch": config.train.micro_batch,
            **figures,
            "varied": varied,
        }


def _measure(stack: str, trace: Path | None, config: "Config", world: "World") -> ExitStatus:
    from normstack.analysis.bench.steps import measure

    (config.run.dir / "result.json").write_text(json.dumps(measure(stack, config, world, trace)))
    return ExitStatus.FINISHED


def _report(rows: Iterable[dict[str, Any]], save: Path | None) -> None:
    from normstack.training.lines import append_line

    header, failed = None, False
    for row in rows:
        if header != (header := list(row)):
            print("".join(f"{name:16}" for name in header).rstrip())
        print("".join(f"{_cell(value):15} " for value in row.values()).rstrip(), flush=True)
        failed |= "failed" in row
        if save:
            append_line(save, row)
    raise typer.Exit(ExitStatus.CRASHED if failed else ExitStatus.FINISHED)


def _cell(value: object) -> str:
    return str(value) if not isinstance(value, float) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
