"""Hides torch from a child process that imports this. transformers would take seconds to load it."""

from importlib.machinery import PathFinder

# A None in `sys.modules` would trip SciPy up.
_find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "torch" else _find(name, *rest)
