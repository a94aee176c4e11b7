"""`normstack train` and `normstack verify`: quick checks first, then the ranks."""

from typing import TYPE_CHECKING

from normstack.configs.errors import ExitStatus
from normstack.launch.arguments import ConfigArgument, Overrides, checked_config

if TYPE_CHECKING:
    from normstack.configs.schema import Config
    from normstack.parallel.world import World


def train(source: ConfigArgument, overrides: Overrides = None) -> None:
    """Train a model. The same command resumes the run."""
    from normstack.configs.layout import plan_layout
    from normstack.data_pipeline.corpus import open_corpus
    from normstack.launch.ranks import check_memory, count_ranks, run_ranks, stated_ranks
    from normstack.training.continuation import check_continuation

    with checked_config(source, overrides) as config:
        check_continuation(config, None)
        if ranks := stated_ranks(config):
            plan_layout(config, ranks)
        check_continuation(config, open_corpus(config.data))
        ranks = count_ranks(config)
        check_memory(config, ranks)
    run_ranks(config, ranks, train_on_rank)


def verify(source: ConfigArgument, overrides: Overrides = None) -> None:
    """Check a config's scheme and layout, at a small size, against one process."""
    from normstack.launch.ranks import count_ranks, run_ranks

    with checked_config(source, overrides) as config:
        config.launch.procs = config.launch.procs or 2 * config.parallel.tensor * config.parallel.pipeline
        ranks = count_ranks(config)
    run_ranks(config, ranks, verify_on_rank)


def train_on_rank(config: "Config", world: "World") -> ExitStatus:
    from normstack.training.loop import train

    return train(config, world)


def verify_on_rank(config: "Config", world: "World") -> ExitStatus:
    from normstack.analysis.verify import verify

    return verify(config, world)
