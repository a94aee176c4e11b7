# Every scheme at 24 blocks x 32, on a CPU.
extends: demo
model: {layers: 24, width: 32, heads: 1, ffn_width: 96}
train: {steps: 200, checkpoint_every: 1000, eval_every: 100, eval_batches: 16, diagnose_every: 50}
optim: {warmup_steps: 40}
sweep:
  vary:
    - {optim.lr: [0.001, 0.003, 0.01], model.scheme: [post, deepnorm, hybrid, hybrid_star, span]}
    - optim.lr: [0.003, 0.01, 0.03]
      model.scheme: [pre, keel, siamese, olmo2, learned, sub_ln, sandwich, mix_ln, residual, ln_scaling, hyper]
    # Two more seeds at each scheme's best rate.
    - {run.seed: [1, 2], optim.lr: 0.001, model.scheme: post}
    - {run.seed: [1, 2], optim.lr: 0.003, model.scheme: [deepnorm, hybrid, hybrid_star, span, sandwich, learned]}
    - {run.seed: [1, 2], optim.lr: 0.01, model.scheme: [pre, keel, siamese, hyper, sub_ln, mix_ln, ln_scaling]}
    - {run.seed: [1, 2], optim.lr: 0.03, model.scheme: [olmo2, residual]}
