"""ZeRO through DeepSpeed's plain engine. DeepSpeed's private names appear in this file only."""

import contextlib
import io
import math
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from normstack.configs.layout import BUCKET_ELEMENTS
from normstack.configs.schema import Config, OptimConfig
from normstack.parallel.groups import Groups, GroupsForDeepSpeed
from normstack.parallel.layers import Vocabulary, Weighted, weighted_modules
from normstack.parallel.libraries import deepspeed
from normstack.parallel.reduction import Action, Reduction

WEIGHT = "weight"
MOMENTS = ("exp_avg", "exp_avg_sq")
LR_RATIO = "lr_ratio"
"""In a parameter group: its rate as a share of the schedule's."""

OptimizerFactory = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]


class _FlatStageOne(deepspeed.runtime.bf16_optimizer.BF16_Optimizer):
    """DeepSpeed's stage 1 with whole fp32 gradients in flat buffers, for any precision.

    Each weight's `.grad` is its part of a buffer. DeepSpeed's own way costs a hook and several kernels for
    each weight, and 1,000 blocks have up to 10,000 weights.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["bfloat16_config"] = SimpleNamespace(enabled=True, immediate_grad_update=True)
        super().__init__(*arguments, **options)

    @torch.no_grad()
    def _flatten_dense_tensors_aligned(self, *arguments: Any) -> Tensor:
        """With a history, it would tie each weight's node to the default stream, which no graph may touch."""
        return super()._flatten_dense_tensors_aligned(*arguments)

    def create_grad_acc_hooks(self) -> None:
        self.gradients: dict[Tensor, Tensor] = {}
        for weights, parts in zip(self.bf16_groups, self.fp32_groups_gradients, strict=True):
            for weight, part in zip(weights, parts, strict=True):
                weight.grad_dtype = torch.float32
                weight.grad = self.gradients[weight] = part.view(weight.shape)

    def clear_lp_grads(self, set_to_none: bool = False) -> None:
        """There are no gradients besides the buffers."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """`step` has cleared the buffers already."""

    def get_grads_for_norm(self, for_clipping: bool = False) -> Any:
        if for_clipping:
            return self.fp32_groups_gradient_flat_partition
        if any(weight.grad is not gradient for weight, gradient in self.gradients.items()):
            raise RuntimeError("a weight's gradient was replaced, so the optimizer would not see it")
        return [torch.stack(torch._foreach_norm(self._counted_once))], {}

    @cached_property
    def _counted_once(self) -> list[Tensor]:
        self.fp32_groups_has_gradients = [[True] * len(weights) for weights in self.bf16_groups]
        return super().get_grads_for_norm()[0]


class ZeroEngine:
    """Holds fp32 masters and moments, each rank a slice; reduces, clips and applies the gradients."""

    def __init__(
        self,
        model: nn.Module,
        create_optimizer: OptimizerFactory,
        config: Config,
        groups: Groups,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """The model's values are ignored: `write` supplies them."""
        self.modules, self.groups, self.device = weighted_modules(model), groups, device
        self.stage = config.parallel.zero
        for module in self.modules:
            # Stage 3 takes its share of one matrix at a time; until then the host's pages stay untouched.
            home = "cpu" if self.stage == 3 else device
            module.weight = nn.Parameter(torch.empty(module.shape, dtype=dtype, device=home))
            # These make the gradient norm count every element of the whole model once.
            vars(module.weight).update(
                tensor_model_parallel=module.is_split, ds_pipe_replicated=module.is_copy
            )
        settings = _settings(config, dtype, sum(module.weight.numel() for module in self.modules))
        # The check is quadratic in the depth, and the broadcast would send values that mean nothing yet.
        replaced = dict.fromkeys(("_check_for_duplicates", "_broadcast_model"), mock.DEFAULT)
        if self.stage == 1:
            replaced["_do_optimizer_sanity_check"] = lambda *_: deepspeed.runtime.engine.BFLOAT16
        with (
            contextlib.redirect_stdout(io.StringIO()),
            mock.patch.multiple(deepspeed.DeepSpeedEngine, **replaced),
            mock.patch.object(deepspeed.runtime.engine, "BF16_Optimizer", _FlatStageOne),
        ):
            deepspeed.init_distributed(dist.get_backend())
            if self.stage == 3:
                deepspeed.zero.Init(
                    model, groups.data, config_dict_or_path=settings, mpu=GroupsForDeepSpeed()
                )
            self.optimizer = create_optimizer(_parameter_groups(self.modules, config.optim))
            self._engine = deepspeed.initialize(
                model=model, optimizer=self.optimizer, mpu=GroupsForDeepSpeed(), config=settings
            )[0]
        self._create_moments()
        self._engine.enable_backward_allreduce = self.stage > 1
        flat = self._engine.optimizer
        buffers = (
            zip(flat.fp32_groups_gradients_flat, flat.bf16_groups, strict=True) if self.stage == 1 else ()
        )
        self._reduction = Reduction(buffers, groups.data)

    def open_gradient_sinks(self) -> None:
        """Stage 1: let the products of backward add straight into the fp32 gradients."""
        for module in self.modules:
            module.gradient_sink = module.weight.grad

    def overlap_reduction(self, passes: int, on_host: Callable[[Action], None]) -> None:
        """Stage 1: reduce the gradients during the last of each step's backward passes."""
        self._reduction.overlap(passes, on_host, {module.weight for module in self.modules if module.is_tied})

    def discard_gradients(self) -> None:
        """Stage 1. All data-parallel ranks must call this."""
        self._reduction.finish()
        self._engine.optimizer.clear_hp_grads()

    def forward(self, **inputs: Tensor) -> Tensor:
        return self._engine(**inputs)

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss)

    def step(self) -> float:
        """Returns the gradient norm before clipping. If that is not finite, no weight changes."""
        for module in self.modules:
            if module.is_tied:
                self._sum_tied_gradient(module.weight)
        self._reduction.finish()
        self._engine.step()
        return math.inf if self._engine.optimizer.overflow else self.gradient_norm

    @property
    def gradient_norm(self) -> float:
        """Known from the moment the optimizer is called."""
        return float(self._engine.optimizer._global_grad_norm)

    @property
    def is_finite(self) -> bool:
        extremes = [torch.stack(flat.detach().aminmax()) for flat in self.flat_masters if flat.numel()]
        return bool(torch.cat(extremes).isfinite().all())

    def _sum_tied_gradient(self, weight: Tensor) -> None:
        dist.all_reduce(weight.grad, group=self.groups.ends)

    @torch.no_grad()
    def read(self, module: Weighted, kind: str = WEIGHT) -> Tensor:
        """One parameter's fp32 master or moment. All data-parallel ranks must call this."""
        value = torch.zeros(module.shape, device=self.device)
        part, held = self._my_part(module, kind, value)
        part.copy_(held[: len(part)])
        if self.groups.data.size() > 1:
            dist.all_reduce(value, group=self.groups.data)
        return value

    def _my_part(self, module: Weighted, kind: str, value: Tensor) -> tuple[Tensor, Tensor]:
        """The elements of `value` that this rank keeps, and where it keeps them, with any padding after."""
        flat, start, place = self.locate(module)
        held = (
            value.new_empty(0)
            if flat is None
            else flat
            if kind == WEIGHT
            else self.optimizer.state[flat][kind]
        )
        return value.view(-1)[start : start + place.stop - place.start], held[place]

    @torch.no_grad()
    def write(self, module: Weighted, value: Tensor, kind: str = WEIGHT) -> None:
        """The reverse of `read`. All data-parallel ranks must call this, with the same value."""
        part, held = self._my_part(module, kind, value)
        held.zero_()[: len(part)].copy_(part)
        if kind == WEIGHT:
            with deepspeed.zero.GatheredParameters(module.weight, modifier_rank=0, enabled=self.stage == 3):
                module.weight.copy_(value)

    def locate(self, module: Weighted) -> tuple[Tensor | None, int, slice]:
        """This rank's slice of a master: its flat tensor, its start in the parameter, its place in that."""
        weight: Any = module.weight
        if self.stage == 3:
            index, first, count = self._engine.optimizer.grad_position[weight.ds_id]
            return self.flat_masters[index], self.groups.data.rank() * count, slice(first, first + count)
        if (mapping := weight._hp_mapping) is None:
            return None, 0, slice(0, 0)
        address = mapping.hp_fragment_address
        place = slice(address.start, address.start + address.numel)
        return self.flat_masters[mapping.param_group_index], mapping.lp_fragment_address.start, place

    def set_updates(self, count: int) -> None:
        """The updates applied so far, which Adam's bias correction depends on."""
        for state in self.optimizer.state.values():
            state["step"].fill_(count)

    @property
    def flat_masters(self) -> list[Tensor]:
        if self.stage == 3:
            return self._engine.optimizer.fp32_partitioned_groups_flat
        return [group["params"][0] for group in self.optimizer.param_groups]

    def _create_moments(self) -> None:
        """torch and DeepSpeed would wait for the first step, but a checkpoint is loaded before it."""
        for flat in self.flat_masters:
            step = torch.zeros((), device=flat.device)
            self.optimizer.state[flat] = {"step": step} | {kind: torch.zeros_like(flat) for kind in MOMENTS}
        if self.stage < 3:
            self._engine.optimizer._lazy_init_hp_params_optimizer_state()

    def close(self) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            self._engine.destroy()


def _parameter_groups(modules: list[Weighted], optim: OptimConfig) -> list[dict[str, Any]]:
    """Always three, as DeepSpeed runs a collective per group across the stages: a matrix fills an empty one.

    A tied matrix is thus alone in its group, so that both copies are sliced and rounded alike.
    """
    vocabularies = [module.weight for module in modules if isinstance(module, Vocabulary)]
    matrices = [m.weight for m in modules if len(m.shape) == 2 and not isinstance(m, Vocabulary)]
    gains = [module.weight for module in modules if len(module.shape) < 2]

    def group(weights: list[nn.Parameter], **settings: float) -> dict[str, Any]:
        return {"params": weights, **settings} if weights else {"params": [matrices.pop()]}

    first = group(vocabularies, **{LR_RATIO: optim.embedding_lr_ratio})
    last = group(gains, weight_decay=0.0, **{LR_RATIO: optim.gain_lr_ratio})
    return [first, {"params": matrices}, last]


def _settings(config: Config, dtype: torch.dtype, parameters: int) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": config.parallel.zero,
        "reduce_bucket_size": min(parameters, BUCKET_ELEMENTS),
        "overlap_comm": False,
        "stage3_prefetch_bucket_size": min(parameters, BUCKET_ELEMENTS),
        "stage3_max_live_parameters": BUCKET_ELEMENTS,  # or prefetching gathers up to 1e9 of them
        "stage3_param_persistence_threshold": config.model.width,  # gains stay whole, matrices do not
        "stage3_max_reuse_distance": 0,  # looking ahead for reuse is quadratic in the depth
    }
    if config.parallel.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return {
        # We scale the loss and say when a step ends; DeepSpeed must do neither.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.optim.clip,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # its own needs a compiler
        "bf16": {"enabled": dtype == torch.bfloat16, "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "timers": {"throughput": {"enabled": False}},
    }
