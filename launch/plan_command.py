"""`normstack plan`: sizes and layouts, worked out without a GPU."""

import os
from typing import Annotated

import typer

from normstack.configs.devices import DEVICES
from normstack.configs.errors import InputError, suggest
from normstack.launch.arguments import ConfigArgument, Overrides, checked_config

ASSUMED_VOCABULARY = 32_000


def plan(
    source: ConfigArgument,
    overrides: Overrides = None,
    *,
    gpus: Annotated[int, typer.Option(min=1, max=2**17, metavar="N", help="GPUs in the whole job.")],
    device: Annotated[str, typer.Option(metavar="NAME", help=f"One of {', '.join(DEVICES)}.")] = "h100",
    memory: Annotated[
        float | None, typer.Option(min=1, metavar="GIB", help="Replaces the device's memory.")
    ] = None,
    gpus_per_node: Annotated[
        int, typer.Option(min=1, max=256, metavar="N", help="GPUs that share a fast link.")
    ] = 8,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many layouts to show.")] = 5,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Instead, start rank 0 of the config's own layout on fake tensors."),
    ] = False,
) -> None:
    """Print a run's sizes, and rank the layouts that it can take. Needs no GPU."""
    from normstack.configs.layout import plan_layout
    from normstack.configs.values import fold_name
    from normstack.data_pipeline.corpus import open_corpus

    if (card := DEVICES.get(fold_name(device))) is None:
        raise InputError(f"--device: '{device}' is not known. {suggest(fold_name(device), DEVICES)}")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a login node's GPU is not ours to use
    with checked_config(source, overrides) as config:
        layout = plan_layout(config, gpus) if dry_run else None
        corpus = open_corpus(config.data) if config.data.sources else None
    vocab_size = corpus.vocab_size if corpus else config.data.vocab_size or ASSUMED_VOCABULARY
    described = corpus.describe(config.train.steps * config.train.global_batch) if corpus else []
    for line in described or [f"none named; assuming {vocab_size:,} pieces (data.vocab_size)"]:
        print(f"data        {line}")
    if layout:
        from normstack.analysis.dry_run import dry_run as start_one_rank

        seconds, host_gib, parameters = start_one_rank(config, vocab_size, gpus)
        print(f"rank 0      of {layout}: {parameters:,} parameters")
        print(f"start-up    {seconds:.1f} s of CPU time, {host_gib:.2f} GiB of host memory")
        return
    from normstack.analysis.estimates import Cluster
    from normstack.analysis.plan import describe_plan

    cluster = Cluster(card._replace(memory_gib=memory or card.memory_gib), gpus_per_node)
    for line in describe_plan(config, vocab_size, gpus, cluster, top):
        print(line)
