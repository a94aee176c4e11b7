"""Each block's gradient norm and update-to-weight ratio, taken from the optimizer as it works."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from normstack.parallel.layers import weighted_modules
from normstack.parallel.state import is_original
from normstack.training.trainer import Trainer

GRADIENT, WEIGHT, UPDATE = range(3)


class BlockMeter:
    """Each rank sums squares over the slices that it updates, so the result is the same in any layout."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._slices: dict[Tensor, list[tuple[int, slice, bool]]] = {}
        for block in trainer.blocks:
            for module in weighted_modules(block):
                flat, _, place = trainer.engine.locate(module)
                if flat is not None and is_original(module, trainer.engine):
                    self._slices.setdefault(flat, []).append((block.index, place, len(module.shape) == 2))

    @contextmanager
    def measuring(self) -> Iterator[dict[str, list[float]]]:
        """Wrap one update. The result fills in afterwards, unless the gradient was not finite."""
        engine, layers = self.trainer.engine, self.trainer.config.model.layers
        squares, before = torch.zeros(3, layers, dtype=torch.float64), {}

        def add(row: int, flat: Tensor, values: Tensor) -> None:
            slices = [item for item in self._slices[flat] if row == GRADIENT or item[2]]
            if slices:
                norms = torch.stack([torch.linalg.vector_norm(values[place]) for _, place, _ in slices])
                squares[row].index_add_(
                    0, torch.tensor([item[0] for item in slices]), norms.cpu().double() ** 2
                )

        def before_update(*_: object) -> None:
            for group in engine.optimizer.param_groups:
                for flat in group["params"]:
                    if flat in self._slices:
                        add(GRADIENT, flat, flat.grad)
                        add(WEIGHT, flat, flat.detach())
                        before[flat] = flat.detach().to("cpu", copy=True)  # the device may have no room

        result: dict[str, list[float]] = {}
        with engine.optimizer.register_step_pre_hook(before_update):
            yield result
        for flat, old in before.items():
            add(UPDATE, flat, old.sub_(flat.detach().cpu()))
        norms = torch.tensor(self.trainer.world.sum(squares.flatten().tolist())).view(3, layers).sqrt()
        if norms[WEIGHT].any():
            clip = self.trainer.config.optim.clip
            unclip = max(1.0, (engine.gradient_norm + 1e-6) / clip) if clip else 1.0
            result["grad_norm"] = (norms[GRADIENT] * unclip).tolist()
            result["update_ratio"] = (norms[UPDATE] / norms[WEIGHT]).tolist()
