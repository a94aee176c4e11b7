# 32 blocks x 4096: 6.7B parameters with 32,000 pieces, for 136B tokens.
# Name the corpus: normstack train 7b data.sources=PREPARED_FOLDER
model: {scheme: siamese, layers: 32, width: 4096, heads: 32, ffn_width: 11008}
data: {seq_len: 4096}
train: {steps: 65000, global_batch: 512, micro_batch: 1}
optim: {name: muon, lr: 3e-4, warmup_steps: 2000}
parallel: {tensor: 2, sequence: true}
