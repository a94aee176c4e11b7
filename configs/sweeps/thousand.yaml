# DeepNorm and Keel at 1,000 blocks x 16, without and with gains in the stream's norms.
extends: schemes.yaml
plugins: gainless.py
model: {layers: 1000, width: 16, ffn_width: 48}
train: {steps: 120, eval_every: 60, diagnose_every: 200}
optim: {name: muon, lr: 0.01, warmup_steps: 10}
sweep:
  vary:
    - model.scheme: [keel_gainless, deepnorm_gainless, keel, deepnorm]
