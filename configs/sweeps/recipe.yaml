# How many tokens each recipe needs to match Pre-Norm with AdamW, at 100 blocks x 64.
extends: demo
model: {layers: 100}
train: {steps: 400, checkpoint_every: 1000, eval_every: 100, eval_batches: 16}
optim: {warmup_steps: 40}
sweep:
  vary:
    - {model.scheme: pre, optim.name: adamw, optim.lr: [0.001, 0.003], model.constants.std: [0.02, 0.08]}
    - {train.steps: 150, optim.warmup_steps: 15, optim.name: muon, optim.lr: [0.003, 0.01], model.scheme: [pre, keel, siamese], model.constants.std: [0.08]}
    - {train.steps: 150, optim.warmup_steps: 15, optim.name: muon, optim.lr: [0.003, 0.01], model.scheme: [keel], model.constants.std: [0.02]}
