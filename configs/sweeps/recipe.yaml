extends: schemes.yaml
model: {layers: 100}
train: {eval_every: 50}
sweep:
  vary:
    - {model.scheme: pre, optim.name: [adamw, muon], train.steps: 300, optim.lr: [0.01, 0.003]}
