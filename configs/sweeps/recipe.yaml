# How many tokens each recipe needs to match Pre-Norm with AdamW, at 100 blocks x 64.
extends: demo
model: {layers: 100}
train: {steps: 400, checkpoint_every: 1000, eval_every: 100, eval_batches: 16}
optim: {warmup_steps: 40}
sweep:
  vary:
    # A deviation of 0.08 is where SiameseNorm's weights start at this width.
    - {model.scheme: pre, optim.name: adamw, optim.lr: [0.001, 0.003], model.constants.std: [0.02, 0.08]}
    - {train.steps: 150, optim.warmup_steps: 15, optim.name: muon, optim.lr: [0.003, 0.01],
       model.scheme: [pre, keel, siamese], model.constants.std: 0.08}
    - {train.steps: 150, optim.warmup_steps: 15, optim.name: muon, optim.lr: 0.005, optim.gain_lr_ratio: 0.01,
       model.scheme: [siamese, keel], model.constants.std: 0.08}
    - {model.scheme: pre, optim.name: adamw, optim.lr: 0.002, model.constants.std: [0.08, 0.16]}
    - {train.steps: 130, optim.warmup_steps: 13, optim.name: muon, optim.lr: 0.004, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 3, model.scheme: [keel, siamese, pre], model.constants.std: 0.08}
    - {model.scheme: pre, optim.name: adamw, optim.lr: 0.002, model.constants.std: 0.08, run.seed: [1, 2]}
    - {model.scheme: pre, optim.name: adamw, optim.lr: 0.002, model.constants.std: 0.08, optim.embedding_lr_ratio: 5}
