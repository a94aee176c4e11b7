# How many tokens each recipe needs to match Pre-Norm with AdamW, at 100 blocks x 64.
extends: demo
# SiameseNorm's weights start with about this deviation at this width, and it suits the others too.
model: {layers: 100, constants: {std: 0.08}}
train: {steps: 400, checkpoint_every: 1000, eval_every: 100, eval_batches: 16}
optim: {warmup_steps: 40}
sweep:
  vary:
    # The baseline.
    - {model.scheme: pre, optim.lr: [0.001, 0.003], model.constants.std: [0.02, 0.08]}
    - {model.scheme: pre, optim.lr: 0.002, model.constants.std: 0.16}
    - {model.scheme: pre, optim.lr: 0.002, run.seed: [0, 1, 2]}
    - {model.scheme: pre, optim.lr: 0.002, optim.embedding_lr_ratio: [5, 15]}
    - {model.scheme: pre, optim.lr: 0.001, optim.embedding_lr_ratio: [35, 90]}
    - {model.scheme: pre, optim.lr: 0.00025, optim.embedding_lr_ratio: 140}
    - {model.scheme: pre, optim.lr: 0.0005, optim.embedding_lr_ratio: 70, run.seed: [0, 1, 2]}
    # Which scheme does best with Muon.
    - {optim.name: muon, train.steps: 150, optim.warmup_steps: 15, optim.lr: [0.003, 0.01],
       model.scheme: [pre, keel, siamese]}
    - {optim.name: muon, train.steps: 150, optim.warmup_steps: 15, optim.lr: 0.005, optim.gain_lr_ratio: 0.01,
       model.scheme: [keel, siamese]}
    - {optim.name: muon, train.steps: 130, optim.warmup_steps: 13, optim.lr: 0.004, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 3, model.scheme: [pre, keel, siamese]}
    - {optim.name: muon, train.steps: 130, optim.warmup_steps: 13, optim.lr: 0.002, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 6, model.scheme: [keel, deepnorm]}
    - {optim.name: muon, train.steps: 130, optim.warmup_steps: 13, optim.lr: 0.002, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 6, model.scheme: siamese, run.seed: [0, 1, 2]}
    - {optim.name: muon, train.steps: 140, optim.warmup_steps: 14, optim.lr: 0.002, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 6, model.scheme: deepnorm, run.seed: [0, 1, 2]}
    # DeepNorm's rates, and the steps that it needs.
    - {optim.name: muon, train.steps: 150, optim.warmup_steps: 15, optim.lr: 0.002, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: [15, 45], model.scheme: deepnorm}
    - {optim.name: muon, train.steps: 150, optim.warmup_steps: 15, optim.lr: 0.004, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 8, model.scheme: deepnorm}
    - {optim.name: muon, train.steps: 170, optim.warmup_steps: 17, optim.lr: 0.004, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 3, model.scheme: deepnorm}
    - {optim.name: muon, train.steps: 180, optim.warmup_steps: 18, optim.lr: 0.003, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 5, model.scheme: deepnorm}
    - {optim.name: muon, train.steps: 220, optim.warmup_steps: 22, optim.lr: 0.002, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 6, model.scheme: deepnorm}
    - {optim.name: muon, train.steps: 200, optim.warmup_steps: 20, optim.lr: 0.003, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 5, model.scheme: deepnorm}
    - {optim.name: muon, train.steps: 200, optim.warmup_steps: 20, optim.lr: 0.004, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 3, model.scheme: deepnorm}
    - {optim.name: muon, train.steps: 200, optim.warmup_steps: 20, optim.lr: 0.005, optim.gain_lr_ratio: 0.01,
       optim.embedding_lr_ratio: 2, model.scheme: deepnorm, run.seed: [0, 1, 2]}
