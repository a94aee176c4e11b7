"""Our files against Megatron's own reader and writer."""

import io

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from normstack.data_pipeline import token_files
from normstack.data_pipeline.order import Permutation
from normstack.data_pipeline.samples import Samples
from normstack.data_pipeline.token_files import TokenFile, write_index
from normstack.data_pipeline.tokenizer import load_tokenizer
from tests.data.helpers import corpus_of, documents, write


@pytest.mark.parametrize("split", ["train", "validation"])
def test_megatron_opens_a_prepared_folder(split, prepared):
    dataset = IndexedDataset(str(prepared / split))
    tokenizer = load_tokenizer(prepared)
    expected = [[*tokenizer.encode(text), tokenizer.eos_id] for text in documents(prepared, split)]
    assert [dataset[number].tolist() for number in range(len(dataset))] == expected
    assert dataset.document_indices.tolist() == list(range(len(expected) + 1))


@pytest.mark.parametrize(("dtype", "largest"), [(np.uint16, 65_535), (np.int32, 200_000), (np.int64, 2**20)])
def test_megatrons_files_are_read_as_they_are(dtype, largest, tmp_path, monkeypatch):
    sequences = [[1, largest, 3], [4], [5, 6, 7, largest, 9]]
    builder = IndexedDatasetBuilder(str(tmp_path / "web.bin"), dtype)
    for sequence in sequences:
        builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(str(tmp_path / "web.idx"))
    samples = Samples(corpus_of(tmp_path / "web", vocab_size=largest + 1), 8, 0, "train")
    assert samples.read(0, 1).tolist() == [[token for sequence in sequences for token in sequence]]

    monkeypatch.setattr(token_files, "INDEX_STEP", 2)
    ours = io.BytesIO()
    write_index(ours, write(tmp_path / "lengths", np.int32([3, 1, 5]).tobytes()), np.dtype(dtype))
    assert ours.getvalue() == (tmp_path / "web.idx").read_bytes()


def test_offsets_past_four_billion_tokens(tmp_path):
    """In a sparse file, which takes no room."""
    lengths = [2**31 - 1] * 4 + [9]
    tokens, marker = sum(lengths), np.arange(70_000, 70_009, dtype="<i4")
    with (tmp_path / "huge.idx").open("wb") as index:
        write_index(index, write(tmp_path / "lengths", np.int32(lengths).tobytes()), marker.dtype)
    order = Permutation((tokens - 1) // 8, "train 0 0 0")
    late = next(index for index in range(100) if order[index] * 8 > 2**32)
    with (tmp_path / "huge.bin").open("wb") as data:
        for start in (order[late] * 8, tokens - 9):
            data.seek(start * 4)
            data.write(marker.tobytes())

    dataset = IndexedDataset(str(tmp_path / "huge"))  # Its arrays are valid only while it lives.
    assert dataset[4].tolist() == marker.tolist()
    assert TokenFile.open(tmp_path / "huge").tokens == tokens
    samples = Samples(corpus_of(tmp_path / "huge", vocab_size=80_000), 8, 0, "train")
    assert samples.read(late, 1).tolist() == [marker.tolist()]
