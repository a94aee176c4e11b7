extends: schemes.yaml
model: {layers: 100}
train: {eval_every: 50}
sweep:
  vary:
    - {model.scheme: pre, optim.name: adamw, optim.lr: [0.01, 0.003]}
    - {model.scheme: [siamese, keel], optim.name: [muon, adamw], optim.lr: 0.01}
    - {model.scheme: pre, optim.name: muon, optim.lr: 0.01}
