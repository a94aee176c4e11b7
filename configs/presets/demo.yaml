# A 24-block DeepNorm model on the installed Python's standard library: about a minute on two cores.
model: {scheme: deepnorm, layers: 24, width: 64, heads: 2}
data: {sources: "builtin:stdlib", seq_len: 64}
train: {steps: 300, global_batch: 8, micro_batch: 8, checkpoint_every: 100, eval_every: 100}
optim: {lr: 1e-3, warmup_steps: 20, schedule: wsd}
