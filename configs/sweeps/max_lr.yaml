# Keel's maximum-learning-rate test, on a short ramp.
extends: schemes.yaml
optim: {lr: 0.05}
sweep:
  max_lr_test: true
  vary:
    - model.scheme: [post, deepnorm, pre, keel]
