# LayerNorm at the rates that suit RMSNorm. The `schemes` sweep has the RMSNorm runs.
extends: schemes.yaml
sweep:
  vary:
    - {model.norm: layernorm, model.scheme: [pre, keel], optim.lr: 0.01}
    - {model.norm: layernorm, model.scheme: deepnorm, optim.lr: 0.003}
