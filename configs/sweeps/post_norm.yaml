# Post-Norm against DeepNorm as the depth grows, at width 64 and a constant rate.
extends: demo
train: {steps: 400, checkpoint_every: 1000, eval_every: 200, eval_batches: 16}
optim: {lr: 0.001, warmup_steps: 0, schedule: constant}
sweep:
  vary:
    - {model.layers: [6, 24], model.scheme: [post, deepnorm]}
    - {model.layers: 100, model.scheme: [post, deepnorm, pre, keel]}
