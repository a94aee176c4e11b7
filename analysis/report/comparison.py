"""Sorts runs into variants, finds each one's best rate, and says where a comparison is not fair."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, TypeVar

from normstack.analysis.report.max_lr import Limit, limit_of
from normstack.analysis.report.runs import Run
from normstack.analysis.report.unigram import unigram_loss
from normstack.configs.errors import InputError
from normstack.configs.sweep import NAMED_AXES
from normstack.data_pipeline.corpus import open_corpus

# Runs that differ in one of these are different variants. The layout, for one, changes no result.
VARIANT_KEYS = (
    "model.",
    "optim.",
    "data.",
    "stability.",
    "run.start_from",
    "train.steps",
    "train.global_batch",
    "train.precision",
)
SIZE_KEYS = ("model.width", "model.heads", "model.kv_heads", "model.ffn_width")
# A run has stalled unless it ends this far below the unigram loss.
STALL_MARGIN = 0.1

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@dataclass
class Variant:
    """Runs that differ only in their rate and seed."""

    label: str
    layers: int
    runs: list[Run]

    @cached_property
    def by_rate(self) -> dict[float, list[Run]]:
        """The runs that have ended, by rising rate."""
        ended = (run for run in self.runs if run.state in ("finished", "diverged"))
        return dict(sorted(grouped(ended, lambda run: run.config.optim.lr).items()))

    @cached_property
    def mean_losses(self) -> dict[float, float]:
        """By rate, over the seeds that all rates share, or else over all. NaN where any seed diverged."""
        seeds = [{run.config.run.seed for run in runs} for runs in self.by_rate.values()]
        counted = (set.intersection(*seeds) or set.union(*seeds)) if seeds else set()
        return {
            rate: math.nan
            if any(math.isnan(run.final_loss) for run in runs)
            else fmean(run.final_loss for run in runs if run.config.run.seed in counted)
            for rate, runs in self.by_rate.items()
        }

    @property
    def best_rate(self) -> float | None:
        usable = [(loss, rate) for rate, loss in self.mean_losses.items() if not math.isnan(loss)]
        return min(usable)[1] if usable else None

    @property
    def best_losses(self) -> list[float]:
        return [] if self.best_rate is None else [run.final_loss for run in self.by_rate[self.best_rate]]

    @property
    def loss(self) -> float:
        return fmean(self.best_losses) if self.best_losses else math.inf

    @property
    def shown_run(self) -> Run:
        """The first seed at the best rate; where no rate worked, the run that came furthest."""
        if self.best_rate is None:
            return max(self.runs, key=lambda run: len(run.metrics["step"]))
        return min(self.by_rate[self.best_rate], key=lambda run: run.config.run.seed)


class Comparison:
    def __init__(self, runs: Sequence[Run], not_started: Sequence[str]) -> None:
        self.runs, self.not_started = runs, not_started
        self.ramps = [run for run in runs if run.max_lr_test]
        self.ordinary = [run for run in runs if not run.max_lr_test]
        # A run that diverged early has no checkpoint to say what its sources held.
        known = {_sources(run): run.checkpoint[1]["corpus"] for run in runs if run.checkpoint}
        self._corpus = {
            run: run.checkpoint[1]["corpus"] if run.checkpoint else known.get(_sources(run)) for run in runs
        }
        self.label, self.usual_values = _labels(self.ordinary) if self.ordinary else ({}, [])
        ramp_labels, self.usual_in_ramps = _labels(self.ramps) if self.ramps else ({}, [])
        self.label.update(ramp_labels)
        groups = grouped(self.ordinary, lambda run: (self.label[run], run.config.model.layers))
        self.variants = [Variant(*key, members) for key, members in groups.items()]
        self.variants.sort(key=lambda variant: (variant.layers, variant.loss))
        self.unigram: dict[Run, float] = {}
        for members in grouped(runs, self._yardstick).values():
            self.unigram.update(dict.fromkeys(members, self._unigram_loss(members[0])))

    def outcome(self, run: Run) -> str:
        if run.state != "finished" or math.isnan(self.unigram[run]):
            return run.state
        return "trained" if run.final_loss < self.unigram[run] - STALL_MARGIN else "stalled"

    def highest_stable_rate(self, variant: Variant) -> float | None:
        stable = [
            rate
            for rate, runs in variant.by_rate.items()
            if all(self.outcome(run) in ("trained", "finished") for run in runs)
        ]
        return max(stable, default=None)

    @cached_property
    def limits(self) -> dict[Run, Limit]:
        def ramp_of(run: Run) -> Hashable:
            config = run.config
            return self._yardstick(run), config.model.layers, config.optim.lr, config.train.steps

        groups = grouped(self.ramps, ramp_of).values()
        ended = ((run, peers) for peers in groups for run in peers if run.state in ("finished", "diverged"))
        return {run: limit_of(run, peers) for run, peers in ended}

    def warnings(self) -> list[str]:
        found = []
        for what, key, describe in (
            ("their data or tokenizer", self._data, _describe_data),
            ("their number of tokens", _planned_tokens, lambda run: f"{_planned_tokens(run):,} tokens"),
            ("how their loss is measured", _measure, _measure),
        ):
            groups = sorted(grouped(self.ordinary, key).values(), key=len, reverse=True)
            if len(groups) > 1:
                parts = [f"{describe(runs[0])} ({_some([run.name for run in runs])})" for runs in groups]
                found.append(
                    f"The runs differ in {what}, so their losses do not compare: {'; '.join(parts)}."
                )
        if unfinished := [run.name for run in self.runs if run.state not in ("finished", "diverged")]:
            found.append(f"Not finished, and so not ranked: {_some(unfinished)}.")
        if self.not_started:
            found.append(f"Not started: {_some(self.not_started)}.")
        if rescued := [run.name for run in self.runs if _was_rolled_back(run)]:
            found.append(f"Rolled back, and so trained on other samples: {_some(rescued)}.")
        if unknown := [run.name for run in self.runs if math.isnan(self.unigram[run])]:
            found.append(f"The data is gone or has changed, so a stall cannot be told: {_some(unknown)}.")
        return found

    def _data(self, run: Run) -> str:
        return json.dumps([self._corpus[run] or _sources(run), run.config.data.mask_documents])

    def _yardstick(self, run: Run) -> Hashable:
        return self._data(run), _sources(run), _measure(run)

    def _unigram_loss(self, run: Run) -> float:
        try:
            corpus = open_corpus(run.config.data)
            return (
                unigram_loss(run.config, corpus) if self._corpus[run] in (None, corpus.identity) else math.nan
            )
        except InputError:  # a report may be made far from the data; `warnings` says so
            return math.nan


def _labels(runs: Sequence[Run]) -> tuple[dict[Run, str], list[str]]:
    """The scheme and each unusual setting; and the usual values of those. Widths may follow the depth."""
    labels, usual_values = {run: run.config.model.scheme for run in runs}, []
    for key in (key for key in runs[0].settings if key.startswith(VARIANT_KEYS) and key not in NAMED_AXES):
        name = key.removeprefix("model.")
        depths = grouped(runs, lambda run: run.config.model.layers)
        for layers, peers in depths.items() if key in SIZE_KEYS else [(0, runs)]:
            (usual, _), *others = Counter(_show(run, key) for run in peers).most_common()
            if others:
                usual_values.append(f"{name}={usual}" + (f" at {layers:,} blocks" if layers else ""))
            for run in peers:
                labels[run] += "" if _show(run, key) == usual else f", {name}={_show(run, key)}"
    return labels, usual_values


def _show(run: Run, key: str) -> str:
    value: Any = _sources(run) if key == "data.sources" else run.settings[key]
    return value if isinstance(value, str) else json.dumps(value)


def _sources(run: Run) -> str:
    sources = run.config.data.sources
    return " + ".join(f"{one.weight:g} x {one.path}" if len(sources) > 1 else one.path for one in sources)


def _describe_data(run: Run) -> str:
    return _sources(run) + (", with documents masked" if run.config.data.mask_documents else "")


def _planned_tokens(run: Run) -> int:
    return run.config.train.steps * run.config.train.global_batch * run.config.data.seq_len


def _measure(run: Run) -> str:
    train, length = run.config.train, run.config.data.seq_len
    if train.eval_every and (run.is_validated or run.state != "finished"):
        return f"validation on {train.eval_batches * train.global_batch:,} sequences of {length:,} tokens"
    return f"the late training loss, on sequences of {length:,} tokens"


def _was_rolled_back(run: Run) -> bool:
    return bool(run.checkpoint and run.checkpoint[1]["state"].get("left_out"))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
