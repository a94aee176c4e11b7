"""Checks a sweep's runs against what its folder already holds, and says how they stand."""

from collections import Counter
from collections.abc import Sequence

from normstack.analysis.report.sweep_record import SweepRecord
from normstack.configs.errors import SettingError
from normstack.configs.layout import check_parallel, plan_layout
from normstack.configs.loader import load_config, resolved_settings
from normstack.configs.schema import Config
from normstack.configs.sweep import Sweep, load_sweep
from normstack.data_pipeline.corpus import Corpus, open_corpus
from normstack.launch.submit_command import check_job
from normstack.model.schemes import check_scheme
from normstack.training.continuation import DATA_KEYS, MODEL_KEYS, TRAINING_KEYS, changes, check_continuation
from normstack.training.run_folder import RunFolder

RESULT_KEYS = (*MODEL_KEYS, *DATA_KEYS, *TRAINING_KEYS, "train.eval_batches", "run.start_from")
ENDED = ("finished", "diverged")


def checked_sweep(source: str, overrides: Sequence[str], on_slurm: bool) -> Sweep:
    corpora: dict[str, Corpus] = {}

    def corpus(config: Config) -> Corpus:
        if (key := config.data.model_dump_json()) not in corpora:
            corpora[key] = open_corpus(config.data)
        return corpora[key]

    def check(config: Config) -> None:
        check_parallel(config)
        check_scheme(config.model, config.plugins)
        _check_unchanged(config)
        if on_slurm:
            check_job(config)
        else:
            plan_layout(config, config.launch.procs or 1)
            check_continuation(config, corpus(config))

    return load_sweep(source, overrides, lambda config: corpus(config).vocab_size, check)


def record_sweep(sweep: Sweep) -> None:
    names = [config.run.dir.name for config in sweep.runs]
    SweepRecord(runs=names, max_lr_test=sweep.settings.max_lr_test).write(sweep.folder)


def state_of(config: Config) -> str:
    return str(RunFolder(config.run.dir).read_record().get("state", "not started"))


def unfinished(sweep: Sweep) -> list[Config]:
    return [config for config in sweep.runs if state_of(config) not in ENDED]


def tally(sweep: Sweep) -> str:
    counts = Counter(map(state_of, sweep.runs))
    return f"{len(sweep.runs)} runs: {', '.join(f'{count} {state}' for state, count in counts.items())}."


def _check_unchanged(config: Config) -> None:
    """`train` lets a run resume under another schedule. In a sweep that would spoil the comparison."""
    folder = RunFolder(config.run.dir)
    folder.check()
    if not folder.config.exists():
        return
    if changed := changes(
        config, {"config": resolved_settings(load_config(str(folder.config)))}, RESULT_KEYS
    ):
        raise SettingError(
            next(iter(changed)),
            f"{folder.path} was run with other settings: {', '.join(changed.values())}. "
            "Set another run.dir for this sweep.",
        )
