import pytest

from normstack.configs.errors import InputError
from normstack.configs.sweep import load_sweep, matrix_parameters, sweep_names
from normstack.model.schemes import BUILT_IN, check_scheme

VOCAB_SIZE = 8192


def check(config):
    if not config.plugins:  # they would stay registered in this process
        check_scheme(config.model)


def load(source, *overrides):
    return load_sweep(str(source), overrides, lambda _: VOCAB_SIZE, check)


@pytest.fixture
def sweep(tmp_path):
    def write(text, *overrides):
        (tmp_path / "mine.yaml").write_bytes(text.encode())
        return load(tmp_path / "mine.yaml", *overrides)

    return write


def names(found):
    return [config.run.dir.name for config in found.runs]


def test_a_file_as_people_type_it_gives_the_clean_files_runs(sweep):
    clean = sweep(
        "extends: demo\nsweep:\n  vary:\n    model.scheme: [pre, mix_ln]\n    optim.lr: [1e-3, 0.01]\n"
    )
    assert names(clean) == [
        f"{scheme}-24-lr{rate}-seed0" for scheme in ("pre", "mix_ln") for rate in ("0.001", "0.01")
    ]
    assert {config.run.dir.parent for config in clean.runs} == {clean.folder}
    assert clean.folder.parts[-2:] == ("runs", "mine")
    typed = "\ufeffExtends: Demo\r\n\r\nSweep:\r\n  Vary:\r\n    Model: {Scheme: [Pre, Mix-LN, pre]}\r\n"
    assert sweep(typed + "    optim: {LR: [0.001, 1E-2, 1e-3]}\r\n").runs == clean.runs


def test_grids_are_joined_and_share_their_runs(sweep):
    found = sweep("sweep: {vary: [{run.seed: [0, 1]}, {run.seed: 1, optim.name: [adamw, muon]}]}")
    assert [name.removeprefix("deepnorm-24-lr0.0003-") for name in names(found)] == [
        "seed0",
        "seed1",
        "seed1-optim.name=muon",
    ]


def test_an_override_replaces_an_axis(sweep):
    found = sweep("sweep: {vary: {optim.lr: [1, 2]}}", "sweep.vary.optim.lr=[3]", "model.layers=2")
    assert names(found) == ["deepnorm-2-lr3.0-seed0"]


def test_awkward_values_get_plain_and_distinct_folders(sweep):
    found = sweep(f"sweep: {{vary: {{data.sources: ['/../a b', '/../a;b', /{'x' * 300}]}}}}")
    assert len(set(names(found))) == 3
    assert all(
        config.run.dir.parent == found.folder and len(config.run.dir.name) < 200 for config in found.runs
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: demo", "sweep: is missing"),
        ("sweep:\n  vari: {}", r"mine.yaml:2: sweep.vari: no such setting. Did you mean 'vary'"),
        ("sweep:\n  vary:\n    lr: [1]", r"mine.yaml:3: lr: no such setting. Did you mean 'optim.lr'"),
        (
            "sweep:\n  vary:\n    optim.lr:\n    - 1\n    - fast",
            r"mine.yaml:5: optim.lr: should be a valid number",
        ),
        ("sweep:\n  vary:\n  - run.seed: 1\n  - model.scheme: kel", r"mine.yaml:4: .*Did you mean 'keel'"),
        ("sweep:\n  vary:\n    optim.lr: []", r"mine.yaml:3: .*has no values"),
        ("sweep:\n  vary:\n    run.dir: [a, b]", r"mine.yaml:3: .*cannot vary"),
        ("sweep:\n  vary:\n    run: [{dir: a}]", r"mine.yaml:3: .*not a whole section"),
        ("sweep:\n  vary: [pre, post]", r"mine.yaml:2: .*expected `key: value` pairs"),
        ("stability: {rollbacks: 1}\nsweep: {vary: {run.seed: 1}}", r"mine.yaml:1: stability.rollbacks"),
        ("sweep: {vary: {stability.skip_spikes: 4}}", "would hide the instability"),
        ("sweep: {parameters: 1000, vary: {run.seed: 1}}", r"mine.yaml:1: sweep.parameters: .*would fit"),
        (f"sweep: {{vary: {{run.seed: {[*range(77)]}, model.layers: {[*range(1, 14)]}}}}}", "1,001 runs"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(sweep, text, message):
    with pytest.raises(InputError, match=message):
        sweep(text)


@pytest.mark.parametrize("tensor", [1, 2])
def test_equal_parameters_trade_width_for_depth(sweep, tensor):
    text = "model: {width: 256, heads: 8, kv_heads: 4}\n"
    text += "sweep: {parameters: 3e8, vary: {model.layers: [12, 100, 400]}}"
    models = [config.model for config in sweep(text, f"parallel.tensor={tensor}").runs]
    assert [matrix_parameters(model, VOCAB_SIZE) for model in models] == pytest.approx([3e8] * 3, rel=0.01)
    assert models[0].width > models[1].width > models[2].width
    assert {(model.head_size, model.heads // model.key_heads) for model in models} == {(32, 2)}
    assert not any(model.key_heads % tensor or model.inner_width % tensor for model in models)


def test_the_max_lr_test_raises_the_rate_to_the_last_step(sweep):
    (config,) = sweep("train: {steps: 500}\nsweep: {max_lr_test: True, vary: {optim.lr: 0.05}}").runs
    assert (config.optim.warmup_steps, config.train.eval_every) == (500, 10)


@pytest.mark.parametrize("name", sweep_names())
def test_shipped_sweeps_load_by_name(name):
    found = load(name.upper().replace("_", "-"))
    assert found.folder.name == name
    assert len(set(names(found))) == len(found.runs) > 1
    if name == "schemes":
        assert {config.model.scheme for config in found.runs} == set(BUILT_IN)
