# Post-Norm and DeepNorm with and without warm-up, at 6 blocks x 64.
extends: demo
model: {layers: 6}
train: {checkpoint_every: 1000, eval_every: 300, eval_batches: 16}
optim: {lr: 0.003, schedule: constant}
sweep:
  vary:
    run.seed: [0, 1, 2]
    model.scheme: [post, deepnorm]
    optim.warmup_steps: [0, 150]
