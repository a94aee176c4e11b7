"""Process groups, sharded layers, the pipeline, ZeRO and checkpoints."""
