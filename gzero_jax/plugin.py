"""The user's own functions: `reward`, `keep` and `grade`. Only a file that `--plugin` names is ever run.

The main host calls them, and tells the others. So all hosts agree, even on a function whose results vary.
"""

import contextlib
import inspect
import math
import numbers
import statistics
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gzero_jax.errors import PluginError, first_line
from gzero_jax.io.digest import digest
from gzero_jax.io.files import as_path, in_bucket, read_text
from gzero_jax.io.hosts import Hosts

RewardCall = tuple[str, str, str, float]
"""A question, its hint, the unhinted answer and δ."""
Reward = Callable[[Sequence[RewardCall]], list[float]]
Keep = Callable[[str, str, str, str], bool]
Grade = Callable[[Sequence[tuple[str, str]]], list[dict[str, float]]]
"""Gives each response its `SCORE`, followed by any that the user's function named."""
SCORE = "score"

TRIAL_ANSWER = "This answer is made up, to try the plugin before the model loads."
_MODULE = "gzero_plugin"


class _Contract(NamedTuple):
    parameters: tuple[str, ...]
    result: str
    admits: Callable[[float], bool]


_CONTRACTS = {
    "reward": _Contract(("question", "hint", "answer", "delta"), "a finite number", math.isfinite),
    "keep": _Contract(("question", "hint", "chosen", "rejected"), "True or False", lambda value: value in (0, 1)),
    "grade": _Contract(
        ("prompt", "response"), "a number from 0 to 1, or a dict of them", lambda value: 0 <= value <= 1
    ),
}


@dataclass(frozen=True)
class Plugin:
    hosts: Hosts
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    file_digest: str | None = ""
    """The digest of the file's text. None where a function came from Python, whose changes no text would show."""
    grader_digest: str = ""
    """What tells its `grade` from another."""
    folders: Mapping[str, Path] = field(default_factory=dict)
    """For the file's functions, the working folder that it chose as it ran. Nothing else runs there."""

    @classmethod
    def load(cls, name: str, given: Mapping[str, Callable[..., Any]], hosts: Hosts) -> "Plugin":
        """Runs the file, if one is named. A function that is `given` from Python replaces the file's of that name."""
        source = read_text(as_path(name)) if name else ""
        file_digest = digest(source)[:32] if name else ""
        hosts.check_same({"the text of --plugin": file_digest})
        own, folder = _run_file(source, name) if name else ({}, Path())
        functions = {**own, **given}
        folders = dict.fromkeys(own.keys() - given.keys(), folder)
        for role, function in functions.items():
            _check_signature(role, function)
        grader_digest = _digest_of(given["grade"]) if "grade" in given else file_digest
        return cls(hosts, functions, None if given else file_digest, grader_digest, folders)

    @property
    def reward(self) -> Reward | None:
        return (lambda calls: self._call("reward", calls)) if "reward" in self.functions else None

    @property
    def keep(self) -> Keep | None:
        return (lambda *texts: bool(self._call("keep", [texts])[0])) if "keep" in self.functions else None

    @property
    def grade(self) -> Grade | None:
        return (lambda calls: list(map(_as_scores, self._call("grade", calls)))) if "grade" in self.functions else None

    def _call(self, role: str, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        results, problem = [], ""
        if self.hosts.is_main:
            try:
                function, folder = self.functions[role], self.folders.get(role, Path())
                results = [_checked_call(role, function, arguments, folder) for arguments in calls]
            except PluginError as error:
                problem = str(error)
        results, problem = self.hosts.all_gather([results, problem])[0]
        if problem:
            raise PluginError(problem)
        return results


def _run_file(source: str, file_name: str) -> tuple[dict[str, Callable[..., Any]], Path]:
    """The functions that the file defines, and the working folder in which it ends."""
    # Python's own importer reads no bucket, and would leave a __pycache__ beside the file.
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    path = as_path(file_name)
    module.__file__ = str(path if in_bucket(path) else path.absolute())
    with _explaining(file_name, file_name, "the plugin"), contextlib.chdir("."):
        exec(compile(source, file_name, "exec"), vars(module))
        folder = Path.cwd()
    if functions := {role: vars(module)[role] for role in _CONTRACTS if role in vars(module)}:
        return functions, folder
    raise PluginError(f"--plugin: {file_name} defines none of {', '.join(map(_spelled, _CONTRACTS))}.")


def _check_signature(role: str, function: Any) -> None:
    try:
        inspect.signature(function).bind(*_CONTRACTS[role].parameters)
    except TypeError:
        raise PluginError(f"{_defined_at(function)[1]}: `{role}` must be a function {_spelled(role)}.") from None
    except ValueError:  # Some built-in functions have no signature to check.
        return


def _checked_call(role: str, function: Callable[..., Any], arguments: tuple[Any, ...], folder: Path) -> Any:
    contract = _CONTRACTS[role]
    file_name, place = _defined_at(function)
    given = f"{contract.parameters[0]} {arguments[0][:60]!r}"
    with _explaining(file_name, place, f"`{role}`, given the {given},"), contextlib.chdir(folder):
        result = function(*arguments)
        if role == "grade" and isinstance(result, Mapping):
            scores = {name: _number(value, contract) for name, value in result.items() if value is not None}
            if scores and None not in scores.values():
                return {str(name): score for name, score in scores.items()}
        elif (number := _number(result, contract)) is not None:
            return number
    raise PluginError(f"{place}: `{role}` must return {contract.result}, and gave {result!r:.60} for the {given}.")


def _number(result: Any, contract: _Contract) -> float | None:
    if getattr(result, "shape", None) == ():  # A scalar of NumPy, JAX or torch.
        result = np.asarray(result).item()
    return float(result) if isinstance(result, numbers.Real) and contract.admits(float(result)) else None


def _as_scores(result: float | dict[str, float]) -> dict[str, float]:
    return {SCORE: statistics.fmean(result.values()), **result} if isinstance(result, dict) else {SCORE: result}


@contextlib.contextmanager
def _explaining(file_name: str, place: str, what: str) -> Iterator[None]:
    """Names the last line of the user's file that an error passed through. What they print stays out of `--json`."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file_name]
        if isinstance(error, SyntaxError) and error.filename == file_name:
            lines.append(error.lineno)
        place = f"{file_name}, line {lines[-1]}" if lines else place
        cause = f"{type(error).__name__}: {first_line(error)}".removesuffix(": ")
        raise PluginError(f"{place}: {what} raised {cause}. Mend it, and give the same command again.") from None


def _defined_at(function: Any) -> tuple[str, str]:
    """The file of a function, also of a partial one or of an object that is called; and its place in words."""
    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    return (code.co_filename, f"{code.co_filename}, line {code.co_firstlineno}") if code else ("", "The plugin")


def _digest_of(function: Callable[..., Any]) -> str:
    """A function's code and the values that it reads. An object stands as its address, so it errs towards `other`."""
    if not inspect.isfunction(function):
        return digest(function)[:32]
    code, read = function.__code__, inspect.getclosurevars(function)
    parts = code.co_code, code.co_consts, code.co_names, function.__defaults__, read.nonlocals, read.globals
    return digest(parts)[:32]


def _spelled(role: str) -> str:
    return f"{role}({', '.join(_CONTRACTS[role].parameters)})"
