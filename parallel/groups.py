"""The tensor, pipeline and data-parallel process groups, which megatron-core lays out."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any
from unittest import mock

from torch.distributed import ProcessGroup

from normstack.configs.layout import Layout
from normstack.parallel.libraries import parallel_state
from normstack.parallel.world import World


@dataclass(frozen=True)
class Groups:
    tensor: ProcessGroup
    pipeline: ProcessGroup
    data: ProcessGroup
    ends: ProcessGroup | None
    """The first and last pipeline ranks, which hold the copies of a tied embedding."""


def create_groups(layout: Layout, world: World) -> Groups:
    wanted = (layout.tensor, layout.pipeline)
    if not parallel_state.model_parallel_is_initialized() or wanted != (
        parallel_state.get_tensor_model_parallel_world_size(),
        parallel_state.get_pipeline_model_parallel_world_size(),
    ):
        parallel_state.destroy_model_parallel()
        minutes = ceil(world.timeout.total_seconds() / 60)
        create = parallel_state.create_group
        create = create if world.device.type == "cuda" else _sharing(create)
        with mock.patch.object(parallel_state, "create_group", create):
            parallel_state.initialize_model_parallel(
                *wanted, create_gloo_process_groups=False, distributed_timeout_minutes=minutes
            )
    return Groups(
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_pipeline_model_parallel_group(),
        parallel_state.get_data_parallel_group(),
        parallel_state.get_embedding_group(check_initialized=False),
    )


def _sharing(create: Callable[..., ProcessGroup]) -> Callable[..., ProcessGroup]:
    """Megatron asks for twenty groups, mostly of the same ranks, and each gloo group keeps a thread busy."""
    groups: dict[tuple[int, ...], ProcessGroup] = {}

    def shared(ranks: list[int], *arguments: Any, **options: Any) -> ProcessGroup:
        if tuple(ranks) not in groups:
            groups[tuple(ranks)] = create(ranks, *arguments, **options)
        return groups[tuple(ranks)]

    return shared


class GroupsForDeepSpeed:
    """megatron-core's groups, with two getters that it has dropped and DeepSpeed still calls."""

    def __getattr__(self, name: str) -> Any:
        return getattr(parallel_state, name)

    def get_model_parallel_world_size(self) -> int:
        return parallel_state.get_model_parallel_group().size()

    def get_model_parallel_rank(self) -> int:
        return parallel_state.get_model_parallel_group().rank()
