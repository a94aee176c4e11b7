from pathlib import Path

import pytest

from normstack.configs.errors import InputError
from normstack.configs.loader import load_config, preset_names, resolved_settings, to_yaml
from normstack.configs.reference import settings_page
from normstack.launch.arguments import checked_config

CLEAN = """extends: demo
run: {dir: /runs/a}
model:
  scheme: mix_ln
  norm: layernorm
  tie_embeddings: true
optim:
  lr: 0.0003
train: {steps: 20000}
slurm:
  time: "12:00:00"
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "mine.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with checked_config(str(path), list(overrides)) as config:
            return config

    return load


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "---\n# a note\n\n" + CLEAN.replace("\n", "  \n\n") + "parallel:\n",
        CLEAN.replace("0.0003", "3E-4").replace("20000", "2e4").replace('"12:00:00"', "12:00:00"),
        CLEAN.replace("mix_ln", "Mix-LN").replace("layernorm", "Layer Norm").replace("true", "True"),
        CLEAN.replace("20000", "20_000").replace("tie_embeddings", "Tie-Embeddings").replace("demo", "Demo"),
    ],
)
def test_a_file_as_people_type_it_means_what_it_looks_like(load, typed):
    assert load(typed) == load(CLEAN)


def test_overrides_beat_the_file_which_beats_what_it_extends(load, tmp_path):
    (tmp_path / "base.yaml").write_text("extends: demo\nmodel: {layers: 3, width: 32}\n")
    config = load(
        "extends: base.yaml\nmodel: {layers: 5}\noptim: {lr: 1}", "optim.lr=2e-3", "optim.betas=[0.8, 0.9]"
    )
    assert (config.model.layers, config.model.width, config.model.heads) == (5, 32, 2)
    assert (config.optim.lr, config.optim.betas) == (2e-3, (0.8, 0.9))
    assert config.run.dir == Path("runs/mine").absolute()
    assert load(CLEAN, "run.dir=/a: b #007").run.dir == Path("/a: b #007")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model:\n  layer: 3", r"mine.yaml:2: model.layer: no such setting. Did you mean 'layers'"),
        ("modle: {}", "Did you mean 'model'"),
        ("train: {lr: 1}", "Did you mean 'optim.lr'"),
        ("model: {scheme: deepnrom}", "model.scheme: .* Did you mean 'deepnorm'"),
        ("optim: {schedule: cosin}", "optim.schedule: .* Did you mean 'cosine'"),
        ("model: {norm: BatchNorm}", "BatchNorm is not offered, because"),
        ("model: {constants: {alfa: 2}}", "model.constants.alfa: .* Did you mean 'alpha'"),
        ("model: {layers: 2.5}", "model.layers: should be a valid integer"),
        ("model: {layers: 0}", "model.layers: should be greater than or equal to 1"),
        ("model: {layers: 1e9}", "model.layers: should be less than"),
        ("model: {layers: 90000, width: 30000, heads: 1}", "parameters"),
        ("model: {width: 100, heads: 3}", "model.heads: 3 heads do not split"),
        ("optim: {lr: nan}", "optim.lr: should be a finite number"),
        ("optim:\n  lr: 1\n  LR: 2", r"mine.yaml:3: optim.lr: is already set at .*mine.yaml:2"),
        ("extends: mine.yaml", "cycle: mine.yaml -> mine.yaml"),
        ("extends: deeep", "Did you mean 'deep'"),
        ("model:\n\tlayers: 3", "mine.yaml:2: not valid YAML"),
        ("- 1", "expected sections"),
        ("a: " + "[" * 5000, "nested|not valid"),
        ("a: &a [*a]", "nested 16 deep"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "20,000 values",
        ),
        (b"model: {scheme: \xff}", "not UTF-8"),
        ("parallel: {tensor: 4}", "Use parallel.tensor=2"),
        ("parallel: {pipeline: 2, zero: 3}", "Use parallel.zero=1"),
        ("parallel: {pipeline: 30}", "Use parallel.pipeline=24"),
        ("parallel: {offload: true}", "needs parallel.zero=2"),
        ("plugins: absent.py", "plugins: cannot load"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_wrong_config_is_refused_with_place_and_remedy(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


@pytest.mark.parametrize("name", preset_names())
def test_presets_load_and_survive_being_saved(name, load):
    config = load_config(name)
    assert resolved_settings(load(to_yaml(config))) == resolved_settings(config)


def test_the_settings_page_is_current():
    page = Path(__file__).parents[2] / "docs/settings.md"
    assert page.read_text(encoding="utf-8") == settings_page(), "run `make docs`"
