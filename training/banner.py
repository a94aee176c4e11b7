"""What a run says about itself before its first step."""

import math
import shlex

import torch

from normstack.data_pipeline.corpus import Corpus
from normstack.parallel.state import is_original
from normstack.training.run_folder import RunFolder
from normstack.training.trainer import Trainer


def banner(trainer: Trainer, corpus: Corpus, folder: RunFolder) -> str:
    """All ranks must call this."""
    config, layout, world = trainer.config, trainer.layout, trainer.world
    model, train = config.model, config.train
    originals = [module for module in trainer.engine.modules if is_original(module, trainer.engine)]
    local = sum(math.prod(piece.shape) for module in originals for piece in module.pieces)
    parameters = round(world.sum([local])[0]) // layout.data
    constants = ", ".join(f"{name} = {value:g}" for name, value in trainer.blueprint.scheme.constants.items())
    on_gpu = world.device.type == "cuda"
    device = torch.cuda.get_device_name(world.device) if on_gpu else "CPU"
    precision, kernels = train.precision_on(on_gpu), "fused" if train.is_fused_on(on_gpu) else "plain"
    padding = f", with {layout.padding} of padding" if layout.padding else ""
    lines = [
        ("model", f"{model.layers} blocks x {model.width}, {model.norm}, {parameters:,} parameters"),
        ("scheme", f"{model.scheme}: {constants}"),
        ("ranks", f"{layout} on {device}, ZeRO-{config.parallel.zero}, {precision}, {kernels} kernels"),
        (
            "steps",
            f"{train.steps:,} of {train.global_batch} sequences x {config.data.seq_len} tokens{padding}",
        ),
        *(("data", line) for line in corpus.describe(train.steps * train.global_batch)),
        ("watch", f"tensorboard --logdir {shlex.quote(str(folder.tensorboard))}"),
    ]
    return "\n".join(f"{label:8}{text}" for label, text in lines)
