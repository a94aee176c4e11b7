# DeepNorm and Keel at 1,000 blocks x 32, with the gains at 1/N of the rate and at all of it.
extends: schemes.yaml
model: {layers: 1000}
train: {steps: 250, eval_every: 50}
optim: {name: muon, warmup_steps: 50}
sweep:
  vary:
    - {model.scheme: deepnorm, optim.lr: 0.001}
    - {model.scheme: [keel, deepnorm], optim.lr: 0.003, optim.gain_lr_ratio: 0.001}
