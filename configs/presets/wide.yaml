# 24 blocks x 2048: 1.36B parameters with 32,000 pieces, for 27B tokens.
# Name the corpus: normstack train wide data.sources=PREPARED_FOLDER
model: {scheme: siamese, layers: 24, width: 2048, heads: 16, ffn_width: 5632}
data: {seq_len: 2048}
train: {steps: 52000, global_batch: 256, micro_batch: 8}
optim: {name: muon, lr: 3e-4, warmup_steps: 2000}
