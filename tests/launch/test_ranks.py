"""Refusals on a machine with GPUs, which is pretended here."""

import pytest

from normstack.configs.errors import SettingError
from normstack.configs.loader import load_config
from normstack.launch import ranks


@pytest.fixture(autouse=True)
def two_gpus(monkeypatch):
    monkeypatch.setattr(ranks, "_gpus", lambda: 2)
    monkeypatch.delenv("NORMSTACK_SHARE_GPU", raising=False)


def test_each_gpu_gets_a_rank_and_each_rank_needs_a_gpu(monkeypatch):
    config = load_config("demo", ["train.kernels=plain"])
    assert ranks.count_ranks(config) == 2
    for name, value in {"RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4, "MASTER_PORT": 1}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(SettingError, match="4 ranks need a GPU each"):
        ranks.count_ranks(config)


def test_fused_kernels_need_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(SettingError, match="C compiler"):
        ranks.count_ranks(load_config("demo"))
