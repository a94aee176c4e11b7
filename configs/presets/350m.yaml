# 24 blocks x 1024: 374M parameters with 32,000 pieces, for 7.3B tokens.
# Name the corpus: normstack train 350m data.sources=PREPARED_FOLDER
model: {scheme: siamese, layers: 24, width: 1024, heads: 16, ffn_width: 2816}
data: {seq_len: 2048}
train: {steps: 14000, global_batch: 256, micro_batch: 8}
optim: {name: muon, lr: 3e-4, warmup_steps: 1000}
