# `recipe` with four times the tokens in each step.
extends: recipe.yaml
train: {global_batch: 32, eval_batches: 4}
sweep:
  vary:
    - {model.scheme: pre, optim.lr: 0.0005, optim.embedding_lr_ratio: 40}
    - {model.scheme: pre, optim.lr: 0.001, optim.embedding_lr_ratio: 20}
    - {model.scheme: pre, optim.lr: 0.002, optim.embedding_lr_ratio: 10}
    - {model.scheme: pre, optim.lr: 0.004, optim.embedding_lr_ratio: 4}
    - {optim.name: muon, train.steps: 170, optim.warmup_steps: 17, optim.lr: 0.003, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 5, model.scheme: deepnorm}
    - {optim.name: muon, train.steps: 170, optim.warmup_steps: 17, optim.lr: 0.006, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 2, model.scheme: [deepnorm, siamese]}
    - {optim.name: muon, train.steps: 170, optim.warmup_steps: 17, optim.lr: 0.006, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 2, model.scheme: deepnorm, optim.muon_momentum: 0.85}
    - {optim.name: muon, train.steps: 170, optim.warmup_steps: 17, optim.lr: 0.012, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 1, model.scheme: deepnorm}
    - {optim.name: muon, train.steps: 240, optim.warmup_steps: 24, optim.lr: 0.005, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 3, model.scheme: deepnorm}
    - {optim.name: muon, train.steps: 255, optim.warmup_steps: 25, optim.lr: 0.006, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 2, model.scheme: deepnorm}
    - {optim.name: muon, train.steps: 260, optim.warmup_steps: 26, optim.lr: 0.005, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 3, model.scheme: deepnorm}
