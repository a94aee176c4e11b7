"""Runs a step's micro-batches through this rank's stages, on a 1F1B or interleaved 1F1B schedule."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B


class Pipeline:
    """A stage is called with the streams, `tokens` and `targets`. The last one returns its summed loss."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        group: ProcessGroup,
        streams: Sequence[Tensor],
        micro_steps: int,
        loss_scale: float,
    ) -> None:
        """`streams` are examples of what crosses a border. Without them torch makes a trial pass."""
        device, count = streams[0].device, len(modules) * group.size()
        dist.all_reduce(torch.zeros(1, device=device), group=group)  # NCCL wants a collective before sends
        loss = torch.zeros((), device=device, requires_grad=True)
        self._micro_steps = micro_steps
        stages = self._stages = [
            PipelineStage(
                module,
                index,
                count,
                device,
                input_args=tuple(streams) if index else (),
                output_args=tuple(streams) if index < count - 1 else (loss,),
                group=group,
            )
            for module, index in zip(modules, stage_indices(group, len(modules)), strict=True)
        ]

        def scaled(summed_loss: Tensor, _targets: Tensor) -> Tensor:
            return summed_loss * loss_scale

        # torch's own scaling would divide `.grad`, which DeepSpeed has already moved to its buffer.
        self._schedule = (
            Schedule1F1B(stages[0], micro_steps, scaled, scale_grads=False)
            if len(stages) == 1
            else ScheduleInterleaved1F1B(list(stages), micro_steps, scaled, scale_grads=False)
        )

    def run(self, tokens: Tensor, targets: Tensor) -> list[Tensor]:
        """The scaled losses, on the last rank. Backward runs too where gradients are enabled."""
        losses: list[Tensor] = []
        if torch.is_grad_enabled():
            self._ask_for_stream_gradients()
        run = self._schedule.step if torch.is_grad_enabled() else self._schedule.eval
        run(tokens=tokens, targets=targets, target=targets, losses=losses, return_outputs=False)
        return losses

    def most_in_flight(self, number: int) -> int:
        """How many micro-batches this rank's stage `number` can have between their forward and backward."""
        stage, schedule = self._stages[number], self._schedule
        if isinstance(schedule, Schedule1F1B):
            return min(self._micro_steps, stage.num_stages - stage.stage_index)
        actions = filter(None, schedule.pipeline_order[stage.group_rank])
        kinds = [
            action.computation_type.name for action in actions if action.stage_index == stage.stage_index
        ]
        return max(accumulate(1 if kind == "FORWARD" else -1 for kind in kinds))

    def _ask_for_stream_gradients(self) -> None:
        """torch 2.11 does so only as it makes the receive buffers, and not if an evaluation comes first."""
        for stage in self._stages:
            for received in (each for batch in stage.args_recv_info.values() for each in batch):
                if (buffer := getattr(received, "buffer", None)) is not None:
                    buffer.requires_grad_()


def stage_indices(group: ProcessGroup, stages_per_rank: int) -> range:
    return range(group.rank(), stages_per_rank * group.size(), group.size())
