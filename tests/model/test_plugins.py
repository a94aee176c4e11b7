"""Schemes from outside the package, and what keeps every scheme portable."""

import ast
import re
import sys
from pathlib import Path

import pytest

from normstack.configs.errors import SettingError
from normstack.model import schemes
from normstack.model.schemes import base, scheme_names
from tests.model.equations import Scope
from tests.model.helpers import (
    SCHEMES,
    assert_near,
    by_name,
    fresh_model,
    logits_of,
    loss_and_gradients,
    moved_model,
    random_tokens,
)

PAGE = (Path(__file__).parents[2] / "docs" / "schemes.md").read_text(encoding="utf-8")
(EXAMPLE,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def load_plugin(tmp_path):
    def load(source):
        path = tmp_path / "plugin.py"
        path.write_text(source)
        return scheme_names([str(path)])

    before = set(base.REGISTRY)
    yield load
    for name in set(base.REGISTRY) - before - set(SCHEMES):
        del base.REGISTRY[name]


def test_the_example_in_the_docs_does_what_the_page_says(load_plugin):
    assert len(EXAMPLE.splitlines()) < 25
    assert "layer_scale" in load_plugin(EXAMPLE)
    decoder, tokens = moved_model("layer_scale"), random_tokens()
    weights = by_name(decoder)
    m = Scope(weights, decoder.blueprint.model)
    x = m["embed_tokens.weight"][tokens]
    for _, b, name, f in m.sublayers():
        x = x + (0.5 + b[f"scheme.{name}_scale.weight"]) * f(b.norm(f"{name}_in", x))
    assert_near(logits_of(decoder, tokens), m.norm("final", x) @ weights["lm_head.weight"].T, 1e-12)
    assert all(gradient.any() for gradient in loss_and_gradients(decoder)[1].values())


def test_a_plugin_cannot_take_a_built_in_name(load_plugin):
    with pytest.raises(SettingError, match="'pre' already exists"):
        load_plugin(EXAMPLE.replace("layer_scale", "pre"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("{name}_scale", "{name}_in", "two different things"), (", self.width)", ")", "a vector or a matrix")],
)
def test_a_wrong_weight_is_refused_when_the_model_is_built(load_plugin, old, new, message):
    load_plugin(EXAMPLE.replace(old, new))
    with pytest.raises(ValueError, match=message):
        fresh_model("layer_scale")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_docs_name_each_scheme_and_its_constants(scheme):
    assert f"\n| `{scheme}` | " in PAGE
    assert all(f"`{name}`" in PAGE for name in fresh_model(scheme).blueprint.scheme.constants)


@pytest.mark.parametrize("module", ["base", *SCHEMES])
def test_a_scheme_needs_only_torch_and_the_base_module(module):
    imported = set()
    for node in ast.walk(ast.parse(Path(schemes.__file__).with_name(f"{module}.py").read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported |= {node.module} if isinstance(node, ast.ImportFrom) else {n.name for n in node.names}
    packages = {name.split(".")[0] for name in imported - {base.__name__}}
    assert packages <= {"torch", *sys.stdlib_module_names}
