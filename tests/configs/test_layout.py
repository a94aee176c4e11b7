import random
import re

import pytest

from normstack.configs.errors import SettingError
from normstack.configs.layout import plan_layout, stage_blocks, stage_overheads
from normstack.configs.loader import load_config


def test_every_sequence_and_block_has_one_place():
    generator, base = random.Random(0), load_config("deep")
    for _ in range(300):
        config = base.model_copy(deep=True)
        config.parallel.pipeline, config.parallel.interleave = generator.choice(
            [(1, 1), (3, 1), (4, 2), (7, 3)]
        )
        config.model.layers = generator.randint(21, 300)
        config.train.global_batch, config.train.micro_batch = (
            generator.randint(1, 600),
            generator.randint(1, 9),
        )
        layout = plan_layout(config, config.parallel.pipeline * generator.randint(1, 64))
        rows = [layout.rows(rank) for rank in range(layout.data)]
        assert [row for share in rows for row in share] == list(range(config.train.global_batch))
        assert max(map(len, rows)) <= layout.micro_batch * layout.micro_steps
        assert layout.micro_batch <= config.train.micro_batch
        stages = stage_blocks(config, 32000)
        assert [block for stage in stages for block in stage] == list(range(config.model.layers))
        loads = [
            len(stage) + extra for stage, extra in zip(stages, stage_overheads(config, 32000), strict=True)
        ]
        assert all(
            load - 1 <= min(loads) for load, stage in zip(loads, stages, strict=True) if len(stage) > 1
        )


def test_the_last_stage_gives_up_blocks_for_its_loss():
    config = load_config("abyss", ["parallel.pipeline=4"])
    assert [len(stage) for stage in stage_blocks(config, 32000)] == [251, 251, 252, 246]


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [("parallel.tensor=2 parallel.pipeline=4", 6), ("parallel.tensor=4", 4), ("parallel.pipeline=3", 4)],
)
def test_the_remedy_for_a_refused_layout_works(settings, ranks):
    with pytest.raises(SettingError) as refusal:
        plan_layout(load_config("deep", settings.split()), ranks)
    remedy = re.findall(r"parallel\.\w+=\d+", str(refusal.value))
    layout = plan_layout(load_config("deep", [*settings.split(), *remedy]), ranks)
    assert layout.tensor * layout.pipeline * layout.data == ranks
