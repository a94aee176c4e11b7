import threading
from collections import Counter
from fractions import Fraction
from itertools import count

import numpy as np
import pytest

from normstack.configs.errors import InputError
from normstack.data_pipeline.order import Blend, Permutation
from normstack.data_pipeline.prefetch import prefetch
from normstack.data_pipeline.samples import Samples
from normstack.data_pipeline.token_files import TokenFile, TokenStream
from tests.data.helpers import corpus_of, write_pair


@pytest.fixture
def counting(tmp_path):
    """50 samples of 4 tokens, where each token is its own position."""
    return corpus_of(write_pair(tmp_path / "counting", range(201)), vocab_size=201)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 16, 17, 1000, 4097])
def test_a_permutation_has_each_index_once(size):
    permutation = Permutation(size, "key")
    assert sorted(permutation[index] for index in range(size)) == list(range(size))


def test_a_permutation_scatters_neighbours_evenly():
    size = 10**11
    permutation = Permutation(size, "key")
    tenths = [permutation[index] * 10 // size for index in range(20_000)]
    pairs = Counter(zip(tenths[::2], tenths[1::2], strict=True))
    chi_squared = sum((pairs[a, b] - 100) ** 2 / 100 for a in range(10) for b in range(10))
    assert chi_squared < 149  # The 99.9th percentile at 99 degrees of freedom


@pytest.mark.parametrize("weights", [[1], [1, 1], [1, 999], [3, 1, 4, 1, 5, 9, 2]])
def test_a_blend_keeps_its_shares_and_skips_no_sample(weights):
    blend = Blend([Fraction(weight) for weight in weights])
    given = [0] * len(weights)
    for index in range(3000):
        assert blend.counts(index) == given
        assert np.abs(np.array(weights) / sum(weights) * index - given).max() <= 1.5
        source, earlier = blend.locate(index)
        assert earlier == given[source]
        given[source] += 1


def test_each_epoch_has_every_target_once_in_a_new_order(counting):
    samples = Samples(counting, 4, seed=0, split="train")
    epochs = [samples.read(first, 50) for first in (0, 50, 50 * 10**15)]
    for epoch in epochs:
        assert (epoch.dtype, epoch.shape) == (np.int64, (50, 5))
        assert sorted(epoch[:, 1:].flat) == list(range(1, 201))
        assert (np.diff(epoch) == 1).all()
    assert len({epoch.tobytes() for epoch in epochs}) == 3


def test_a_sample_depends_only_on_the_seed_and_its_index(counting):
    whole = Samples(counting, 4, 0, "train").read(0, 120)
    samples = Samples(counting, 4, 0, "train")
    for first, size in ((110, 10), (3, 1), (45, 20), (7, 0)):
        assert np.array_equal(samples.read(first, size), whole[first : first + size])
    assert not np.array_equal(Samples(counting, 4, 1, "train").read(0, 120), whole)


def test_each_source_of_a_blend_has_its_own_epochs(tmp_path):
    low, high = write_pair(tmp_path / "low", range(41)), write_pair(tmp_path / "high", range(100, 341))
    starts = Samples(corpus_of(low, high, weights=[1, 3], vocab_size=341), 4, 0, "train").read(0, 80)[:, 0]
    assert Counter(starts) == dict.fromkeys(range(0, 40, 4), 2) | dict.fromkeys(range(100, 340, 4), 1)


def test_validation_ignores_the_seed_and_wraps_round(prepared, tmp_path, counting):
    corpus = corpus_of(write_pair(tmp_path / "train-only", [599] * 50), prepared)
    held_out = np.fromfile(prepared / "validation.bin", "<u2")
    first, second = (Samples(corpus, 4, seed, "validation").read(0, 20) for seed in (0, 1))
    assert np.array_equal(first, second)
    assert all(row.astype("<u2").tobytes() in held_out.tobytes() for row in first)
    too_long = Samples(corpus, 2 * len(held_out), 0, "validation").read(3, 1)
    assert too_long.tolist() == [[*held_out, *held_out, held_out[0]]]
    with pytest.raises(InputError, match="has a validation split"):
        Samples(counting, 4, 0, "validation")


def test_a_stream_runs_across_more_files_than_stay_open(tmp_path):
    files = [TokenFile.open(write_pair(tmp_path / str(n), [2 * n, 2 * n + 1])) for n in range(300)]
    assert TokenStream(files).read(1, 602).tolist() == [*range(1, 600), 0, 1, 2]


@pytest.mark.parametrize("token", [10, -1])
def test_a_token_outside_the_vocabulary_is_named(token, tmp_path):
    corpus = corpus_of(write_pair(tmp_path / "web", [1, 2, token, 3, 4]), vocab_size=10)
    with pytest.raises(InputError, match=f"web holds token id {token}, outside the vocabulary of 10"):
        Samples(corpus, 4, 0, "train").read(0, 1)


def test_prefetch_keeps_the_order_and_passes_errors_on():
    assert list(prefetch(iter([1, None, 3]))) == [1, None, 3]
    items = prefetch(6 // number for number in (3, 2, 0))
    assert [next(items), next(items)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_prefetch_reads_just_its_depth_ahead_and_stops_when_closed():
    threads, is_ahead = [], threading.Event()

    def source():
        for number in count():
            threads.append(threading.current_thread())
            if number == 3:
                is_ahead.set()
            yield number

    items = prefetch(source(), depth=3)
    assert next(items) == 0
    assert is_ahead.wait(timeout=60)
    items.close()
    assert len(threads) == 4
    assert threads[0].daemon and not threads[0].is_alive()
