# 12 blocks x 768: 134M parameters with 32,000 pieces, for 2.6B tokens.
# Name the corpus: normstack train 125m data.sources=PREPARED_FOLDER
model: {scheme: siamese, layers: 12, width: 768, heads: 12, ffn_width: 2048}
data: {seq_len: 2048}
train: {steps: 10000, global_batch: 128, micro_batch: 16}
optim: {name: muon, lr: 6e-4, warmup_steps: 500}
