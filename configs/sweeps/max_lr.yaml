# Keel's maximum-rate test, at 24 blocks x 32.
extends: schemes.yaml
train: {steps: 500, eval_batches: 4, diagnose_every: 0}
optim: {lr: 0.05}
sweep:
  max_lr_test: true
  vary:
    - model.scheme: [post, deepnorm, hybrid, mix_ln, pre, keel, siamese]
