"""Faults to plant in a run's process before it starts."""

import math
import os
import signal
import time


def at_step(step, action, rank=0):
    """Call `action()` on one rank as a step begins."""
    from normstack.training.loop import Run

    original = Run._step

    def interrupted(self, *arguments):
        if self.state.step + 1 == step and self.world.rank == rank:
            action()
        return original(self, *arguments)

    Run._step = interrupted


def send_self(number):
    os.kill(os.getpid(), number)


def send_launcher(number):
    os.kill(os.getpgrp(), number)
    time.sleep(1)


def send_everyone_twice(number):
    os.killpg(os.getpgrp(), number)
    os.killpg(os.getpgrp(), number)


def die():
    send_self(signal.SIGKILL)


def hang():
    time.sleep(10**6)


def poison(samples, block, forward=1.0, backward=1.0):
    """Scale one block's FFN output, or its gradient, in batches that start at one of `samples`."""
    from normstack.training.loop import Run

    original = Run._step

    def scale(_module, _inputs, output):
        output = output * forward
        if output.requires_grad:
            output.register_hook(lambda gradient: gradient * backward)
        return output

    def poisoned(self, sample, *arguments):
        blocks = [each for each in self.trainer.blocks if each.index == block and sample in samples]
        hooks = [each.ffn.register_forward_hook(scale) for each in blocks]
        try:
            return original(self, sample, *arguments)
        finally:
            for hook in hooks:
                hook.remove()

    Run._step = poisoned


def overflow_weights_at(step):
    from normstack.training.trainer import Trainer

    original, calls = Trainer.update, []

    def update(self, *arguments, **options):
        norm = original(self, *arguments, **options)
        calls.append(norm)
        if len(calls) == step:
            module = self.engine.modules[0]
            self.engine.write(module, self.engine.read(module) * math.inf)
        return norm

    Trainer.update = update
