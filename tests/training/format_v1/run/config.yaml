plugins: []
run:
  dir: /tmp/sample/run
  seed: 0
  start_from:
model:
  scheme: siamese
  constants: {}
  norm: rmsnorm
  norm_eps: 1e-05
  layers: 2
  width: 8
  heads: 2
  kv_heads: 2
  ffn_width: 8
  activation: swiglu
  qk_norm: false
  tie_embeddings: true
  rope_theta: 10000.0
data:
  sources:
  - path: /tmp/sample/tokens
    weight: 1.0
  seq_len: 8
  vocab_size: 30
  eos_id:
  mask_documents: false
train:
  steps: 3
  global_batch: 3
  micro_batch: 1
  precision: fp32
  kernels: auto
  fast_path: false
  recompute: none
  checkpoint_every: 3
  keep_last: 3
  keep_every:
  log_every: 1
  eval_every: 500
  eval_batches: 4
  diagnose_every: 3
  deterministic: false
  peak_tflops:
optim:
  name: adamw
  muon_momentum: 0.95
  lr: 0.01
  warmup_steps: 2
  schedule: constant
  final_lr_ratio: 0.1
  decay_fraction: 0.2
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  eps: 0.0001
  clip: 1.0
stability:
  margin: 1.0
  budget: 300.0
  skip_spikes:
  rollbacks: 0
parallel:
  tensor: 2
  pipeline: 1
  interleave: 1
  sequence: false
  zero: 1
  offload: false
launch:
  procs: 2
  timeout: 1800.0
slurm:
  nodes: 1
  gpus_per_node: 1
  tasks_per_node:
  cpus_per_rank:
  time: 12:00:00
  partition:
  account:
  setup: []
  flags: []
  launcher: srun
  warning_seconds:
  max_restarts: 3
