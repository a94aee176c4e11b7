"""The training loop. One CPU process and a cluster run the same code."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import Any

import numpy as np
import torch

from normstack.configs.errors import ExitStatus, RunError
from normstack.configs.schema import Config
from normstack.configs.sizes import flops_per_token
from normstack.data_pipeline.corpus import open_corpus
from normstack.data_pipeline.prefetch import prefetch
from normstack.data_pipeline.samples import Samples
from normstack.parallel.watchdog import Watchdog
from normstack.parallel.world import World
from normstack.training import hardware
from normstack.training.banner import banner
from normstack.training.block_meter import BlockMeter
from normstack.training.checkpoints import Checkpoints
from normstack.training.continuation import describe_run
from normstack.training.display import Display
from normstack.training.metrics import Metrics
from normstack.training.optimizer import learning_rate
from normstack.training.probe import DepthProbe, first_non_finite
from normstack.training.run_folder import RunFolder
from normstack.training.stability import Stability
from normstack.training.start import resume, start_anew
from normstack.training.state import RunState, Trouble
from normstack.training.stopping import stop_requested
from normstack.training.trainer import Trainer

# The model update says most about the first steps.
EARLY_DIAGNOSTIC_STEPS = (1, 10, 50)


def train(config: Config, world: World) -> ExitStatus:
    folder, display = RunFolder(config.run.dir), Display(world.is_leader, config.train.steps)
    with closing(Watchdog(world, config.launch.timeout)), closing(display):
        world.on_leader(folder.claim)
        try:
            return Run(config, world, folder, display).train()
        except torch.OutOfMemoryError as error:
            remedy = "Lower train.micro_batch or set train.recompute; `normstack plan` shows what fits."
            raise RunError(f"rank {world.rank} ran out of memory. {remedy}\n{error}") from error
        except OSError as error:
            raise RunError(f"{error}. The same command resumes from the newest checkpoint.") from error
        finally:
            folder.release()


class Run:
    def __init__(self, config: Config, world: World, folder: RunFolder, display: Display) -> None:
        self.config, self.world, self.folder, self.display = config, world, folder, display
        if config.train.deterministic:
            hardware.make_deterministic()
        self.corpus = corpus = open_corpus(config.data)
        self.samples = Samples(corpus, config.data.seq_len, config.run.seed, "train")
        self.held_out = (
            Samples(corpus, config.data.seq_len, 0, "validation") if corpus.has_validation else None
        )
        self.trainer = Trainer(config, corpus.vocab_size, corpus.eos_id, world)
        self.checkpoints = Checkpoints(folder, self.trainer, display.say)
        self.meter = BlockMeter(self.trainer)
        self.probe = DepthProbe(self.trainer, (self.held_out or self.samples).read(0, 1), folder.first_output)
        peak = 1e12 * (config.train.peak_tflops or 0) or hardware.peak_flops(world.device, self.trainer.dtype)
        self.peak_tokens_per_s = world.sum([peak])[0] / flops_per_token(
            config.model, config.data.seq_len, corpus.vocab_size
        )
        self.state, self.saved_step = RunState(), 0
        self.metrics: Metrics | None = None

    def train(self) -> ExitStatus:
        self.display.say(banner(self.trainer, self.corpus, self.folder))
        resumed = resume(self.checkpoints, self.corpus)
        state = resumed or start_anew(self.checkpoints, self.corpus)
        layout, tokenizer = str(self.trainer.layout), self.corpus.tokenizer_file
        self.world.on_leader(lambda: self.folder.begin(self.config, state.step, layout, tokenizer))
        self._continue_from(state, "damaged")
        has_output = resumed and self.world.on_leader(self.folder.first_output.exists)
        if self.config.train.diagnose_every and not has_output:
            self.probe.remember_output()
        while (status := self._run_steps()) == ExitStatus.DIVERGED and self._roll_back():
            pass
        self.checkpoints.close()
        self.trainer.close()
        self._end(status)
        return status

    def _continue_from(self, state: RunState, label_for_later_checkpoints: str) -> None:
        self.state, self.saved_step = state, state.step
        self.checkpoints.clear_after(state.step, label_for_later_checkpoints)
        if self.metrics:
            self.metrics.close()
        self.metrics = Metrics(self.folder, state) if self.world.is_leader else None

    def _run_steps(self) -> ExitStatus:
        state, train = self.state, self.config.train
        stability = Stability(self.config.stability, state.health)
        clock, tokens_then, status = time.monotonic(), state.tokens, ExitStatus.FINISHED
        with closing(prefetch(self._batches())) as batches:
            for sample, batch in batches:
                memory = hardware.peak_memory_gib(self.world.device)
                must_stop, is_writing, memory = self.world.max(
                    [stop_requested(), self.checkpoints.is_writing, memory]
                )
                if must_stop:
                    status = ExitStatus.STOPPED
                    break
                if not is_writing:
                    self.checkpoints.finish()
                line = self._step(sample, batch, stability)
                validates = self.held_out and train.eval_every and self._is_due(train.eval_every)
                is_notable = state.step == 1 or "skipped" in line or stability.has_diverged
                if validates or is_notable or self._is_due(train.log_every):
                    seconds = time.monotonic() - clock
                    state.seconds += seconds
                    rate = (state.tokens - tokens_then) / seconds
                    line.update(tokens_per_s=rate, mfu=rate / self.peak_tokens_per_s, memory_gib=memory)
                    line.update(
                        seconds=state.seconds, **({"val_loss": self._validate()} if validates else {})
                    )
                    clock, tokens_then = time.monotonic(), state.tokens
                    self._log(line)
                if stability.has_diverged or (self._is_due(train.checkpoint_every) and not self._save()):
                    return ExitStatus.DIVERGED
        return status if self._save() else ExitStatus.DIVERGED

    def _batches(self) -> Iterator[tuple[int, np.ndarray]]:
        train, rows = self.config.train, self.trainer.rows
        starts = islice(self.state.batch_starts(train.global_batch), max(0, train.steps - self.state.step))
        return ((sample, self.samples.read(sample + rows.start, len(rows))) for sample in starts)

    def _is_due(self, interval: int) -> bool:
        return self.state.step % interval == 0 or self.state.step == self.config.train.steps

    def _step(self, sample: int, batch: np.ndarray, stability: Stability) -> dict[str, Any]:
        state, train, health = self.state, self.config.train, self.state.health
        state.step, state.next_sample = state.step + 1, sample + train.global_batch
        state.tokens += train.global_batch * self.config.data.seq_len
        lr = learning_rate(self.config.optim, state.step, train.steps)
        loss = self.trainer.accumulate(batch)

        interval = train.diagnose_every
        diagnoses = interval and (self._is_due(interval) or state.step in EARLY_DIAGNOSTIC_STEPS)
        measures = diagnoses or stability.begins_trouble(loss) or not health.block_grad_norms
        largest_norm = stability.largest_norm(state.step, loss)
        with ExitStack() as meters:
            measured = meters.enter_context(self.meter.measuring()) if measures else {}
            grad_norm = self.trainer.update(lr, largest_norm)
        is_finite = math.isfinite(loss) and math.isfinite(grad_norm)
        is_applied = is_finite and grad_norm <= largest_norm
        state.updates += is_applied

        stability.observe(state.step, sample, loss, grad_norm)
        if health.trouble is None:
            health.block_grad_norms = measured.get("grad_norm", health.block_grad_norms)
        elif not is_finite and not health.trouble.place:
            with self.trainer.without_graph():
                health.trouble.place = first_non_finite(self.trainer, batch)
        elif not health.trouble.place:
            health.trouble.place = stability.most_grown_block(measured["grad_norm"])
        if diagnoses:
            diagnostics = {"step": state.step, **self.probe.measure()}
            diagnostics["blocks"].update(measured)
            if self.metrics:
                self.metrics.write_diagnostics(diagnostics)
        line = {"step": state.step, "loss": loss, "grad_norm": grad_norm, "lr": lr, "tokens": state.tokens}
        return line if is_applied else line | {"skipped": True}

    def _validate(self) -> float:
        assert self.held_out
        train, rows, losses = self.config.train, self.trainer.rows, []
        for first in range(
            rows.start, rows.start + train.eval_batches * train.global_batch, train.global_batch
        ):
            losses.append(self.trainer.evaluate(self.held_out.read(first, len(rows))))
        return sum(losses) / len(losses)

    def _log(self, line: dict[str, Any]) -> None:
        if "skipped" in line:
            self.display.say(
                f"step {line['step']}: update dropped; its gradient norm is {line['grad_norm']:.3g}."
            )
        self.display.show(line)
        if self.metrics:
            self.metrics.write(line)

    def _save(self) -> bool:
        """False if the weights are not finite, and so must not be saved."""
        state = self.state
        if state.step == self.saved_step:
            return True
        if self.world.max([not self.trainer.engine.is_finite])[0]:
            overflow = Trouble(step=state.step, sample=state.next_sample, place="weights that are not finite")
            state.health.trouble = state.health.trouble or overflow
            return False
        if self.metrics:
            state.event_file_sizes = self.metrics.settle()
        self.checkpoints.save(describe_run(self.config, self.corpus), state)
        self.saved_step = state.step
        return True

    def _divergence(self) -> str:
        trouble = self.state.health.trouble
        assert trouble
        return (
            f"Diverged at step {self.state.step}. Trouble began at step {trouble.step}, in {trouble.place}."
        )

    def _roll_back(self) -> bool:
        failed, trouble = self.state, self.state.health.trouble
        if trouble is None or len(failed.left_out) >= self.config.stability.rollbacks:
            return False
        self.checkpoints.finish()
        if (found := self.checkpoints.newest_intact(before_step=trouble.step)) is None:
            self.display.say("No checkpoint is older than the trouble, so there is no rolling back.")
            return False
        state = self.checkpoints.load(*found)
        # The batches that did the harm come before those that showed it.
        state.left_out = [*failed.left_out, (state.next_sample, failed.next_sample)]
        first, end = state.left_out[-1]
        message = (
            f"{self._divergence()} Rolling back to step {state.step}, without samples {first} to {end - 1}."
        )
        self.display.say(message)
        event = {"event": "rollback", "step": state.step, "message": message}
        self.world.on_leader(lambda: self.folder.update_record(event))
        self._continue_from(state, "diverged")
        return True

    def _end(self, status: ExitStatus) -> None:
        step, trouble = self.state.step, self.state.health.trouble
        if status == ExitStatus.DIVERGED:
            message = self._divergence()
        elif status == ExitStatus.STOPPED:
            message = f"Stopped on request after step {step}. The same command resumes."
        else:
            message = f"Finished at step {step}. The run is in {self.folder.path}."
            message += f" Its loss has been high since step {trouble.step}." if trouble else ""
        if self.metrics:
            self.metrics.close()
            state = status.name.lower()
            self.folder.update_record({"event": state, "step": step}, state=state, step=step, message=message)
        self.display.close()
        self.display.say(message)
