# How many tokens the best schemes need, with Muon, to match Pre-Norm with AdamW at 100 blocks x 32.
extends: schemes.yaml
model: {layers: 100}
train: {eval_every: 50}
sweep:
  vary:
    - {model.scheme: pre, optim.name: adamw, optim.lr: [0.01, 0.003]}
    - {model.scheme: siamese, optim.name: [muon, adamw], optim.lr: 0.01}
    - {model.scheme: keel, optim.name: muon, optim.lr: 0.01}
    # SiameseNorm's weights start at this deviation, so the baseline gets to try it too.
    - {model.scheme: pre, optim.name: adamw, model.constants.std: 0.11, optim.lr: [0.01, 0.003]}
    - {model.scheme: siamese, optim.name: muon, optim.lr: 0.01, train.steps: 70, optim.warmup_steps: 14}
    - {model.scheme: pre, optim.name: adamw, optim.lr: 0.0015}
    - {model.scheme: [siamese, keel], optim.name: muon, optim.lr: 0.01, train.steps: 100, optim.warmup_steps: 20}
