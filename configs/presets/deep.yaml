# 200 blocks x 768: 1.47B parameters with 32,000 pieces, for 29B tokens.
# Name the corpus: normstack train deep data.sources=PREPARED_FOLDER
model: {scheme: deepnorm, layers: 200, width: 768, heads: 6, ffn_width: 2048}
data: {seq_len: 2048}
train: {steps: 56000, global_batch: 256, micro_batch: 2}
optim: {name: muon, lr: 3e-4, gain_lr_ratio: 0.005, warmup_steps: 2000}
