# 1,000 blocks x 256: 0.87B parameters with 32,000 pieces, for 17B tokens.
# Name the corpus: normstack train abyss data.sources=PREPARED_FOLDER
model: {scheme: deepnorm, layers: 1000, width: 256, heads: 2, ffn_width: 768}
data: {seq_len: 2048}
train: {steps: 33000, global_batch: 256, micro_batch: 2}
optim: {name: muon, lr: 3e-4, gain_lr_ratio: 0.001, warmup_steps: 2000}
