# Post-Norm against DeepNorm as the depth grows, with and without warm-up.
extends: schemes.yaml
optim: {lr: 0.002}
sweep:
  vary:
    - {model.layers: [4, 16], model.scheme: [post, deepnorm], optim.warmup_steps: [40, 0]}
    - {model.layers: 8, model.scheme: post, optim.warmup_steps: [40, 0]}
    - {model.layers: 100, model.scheme: [deepnorm, post], optim.warmup_steps: 40}
