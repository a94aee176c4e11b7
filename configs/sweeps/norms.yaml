# LayerNorm at the rates that suit RMSNorm. The `schemes` sweep has the RMSNorm runs.
extends: schemes.yaml
model: {norm: layernorm}
sweep:
  vary:
    - {run.seed: [0, 1, 2], model.scheme: [pre, keel], optim.lr: 0.01}
    - {run.seed: [0, 1, 2], model.scheme: deepnorm, optim.lr: 0.003}
