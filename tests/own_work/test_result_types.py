"""What the Python interface returns has the fields that its annotations name, and no others."""

import types
import typing

import pytest

import gzero_jax
from tests.commands import cli
from tests.learning.conftest import PAGES, SIZES

pytestmark = pytest.mark.usefixtures("fake_engine")


def matches(value, kind):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if typing.is_typeddict(kind):
        fields = typing.get_type_hints(kind)
        assert kind.__required_keys__ <= value.keys() <= fields.keys(), kind
        assert not [name for name in value if not matches(value[name], fields[name])], kind
        return True
    if origin in (types.UnionType, typing.Union):
        return any(matches(value, part) for part in parts)
    if origin in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, origin) and all(matches(each, parts[-1]) for each in items)
    if origin is typing.Literal:
        return value in parts
    return kind is typing.Any or isinstance(value, int | float if kind is float else kind)


def checked(function, *arguments, **flags):
    result = function(*arguments, **flags)
    assert matches(result, typing.get_type_hints(function)["return"])
    return result


def as_keywords(flags):
    return dict(each[2:].split("=", 1) for each in flags)


def test_training_and_what_reads_its_run(talker, tmp_path):
    test = {"eval_tasks": [{"prompt": f"Tea {n}?", "answer": "tea"} for n in range(6)], "eval_max_tokens": 32}
    flags = as_keywords(cli.run_flags(talker, tmp_path / "run")) | test
    run = checked(gzero_jax.run, **flags)["run_folder"]
    assert len(checked(gzero_jax.run, **flags | {"tag": "seeds", "seeds": [0, 1]})["runs"]) == 2
    assert len(checked(gzero_jax.sweep, **flags | {"tag": "sweep", "sweep_controls": ["no_hint"]})["rows"]) == 2
    checked(gzero_jax.evaluate, run, **test)
    checked(gzero_jax.report, run)
    checked(gzero_jax.cost, run)
    checked(gzero_jax.plan, model_name=talker, accelerator="v5litepod-4", estimate=True, eval_tasks=[])
    learning = as_keywords(SIZES) | test | {"model_name": talker, "storage_path": tmp_path, "check_teacher": False}
    (learned,) = checked(gzero_jax.learn, documents=list(PAGES.values()), **learning)["rounds"]
    assert "prompted" in learned["eval"]["test"]
