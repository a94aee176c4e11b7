"""The loss of a model that knows only how often each token occurs. A stalled run gets no lower."""

import numpy as np

from normstack.configs.schema import Config
from normstack.data_pipeline.corpus import Corpus
from normstack.data_pipeline.samples import Samples

STRETCHES, STRETCH_TOKENS = 1024, 16_384
MOST_SCORED_TOKENS = 2**22


def unigram_loss(config: Config, corpus: Corpus) -> float:
    """On the sequences of the run's validation loss; for a run without one, on its first sequences."""
    is_validated = corpus.has_validation and config.train.eval_every
    samples = Samples(corpus, config.data.seq_len, 0, "validation" if is_validated else "train")
    sequences = config.train.global_batch * (
        config.train.eval_batches if is_validated else config.train.steps
    )
    targets = samples.read(0, min(sequences, MOST_SCORED_TOKENS // config.data.seq_len))[:, 1:]
    return float(-np.log(_frequencies(corpus)[targets]).mean())


def _frequencies(corpus: Corpus) -> np.ndarray:
    """From evenly spaced stretches, which cover a small source whole. Each token counts once more."""
    shares = np.zeros(corpus.vocab_size)
    for source in corpus.sources:
        stream, counts = source.streams["train"], np.ones(corpus.vocab_size)
        for start in range(0, stream.tokens, max(STRETCH_TOKENS, stream.tokens // STRETCHES)):
            tokens = stream.read(start, min(STRETCH_TOKENS, stream.tokens - start))
            counts += np.bincount(tokens, minlength=corpus.vocab_size)[: corpus.vocab_size]
        shares += float(source.weight) * counts / counts.sum()
    return shares / shares.sum()
