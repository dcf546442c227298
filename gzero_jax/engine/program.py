"""`jax.jit` for the engine's programs, which are compiled with their hardware's options."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import jax
from jax.stages import Traced, Wrapped

from gzero_jax.engine.mesh.context import MeshContext

_P = ParamSpec("_P")
_T = TypeVar("_T")

_MOST_KEPT = 64
"""Enough for four or five runs that share no program."""

_traced: list[str] = []
"""The name of each program that JAX holds."""


class Program(Generic[_P, _T]):
    """A jitted function whose first argument is a static `MeshContext`."""

    def __init__(
        self, function: Callable[Concatenate[MeshContext, _P], _T], static: tuple[str, ...], donate: tuple[str, ...]
    ) -> None:
        @functools.wraps(function)
        def noting(*arguments: Any, **keywords: Any) -> _T:
            _traced.append(function.__name__)
            return function(*arguments, **keywords)

        @functools.cache
        def jitted(options: tuple[tuple[str, Any], ...]) -> Wrapped:
            names = ("mesh_context", *static)
            return jax.jit(noting, static_argnames=names, donate_argnames=donate, compiler_options=dict(options))

        self._jitted = jitted

    def __call__(self, mesh_context: MeshContext, *arguments: _P.args, **keywords: _P.kwargs) -> _T:
        return self._jitted(mesh_context.hardware.compiler_options)(mesh_context, *arguments, **keywords)

    def trace(self, mesh_context: MeshContext, *arguments: Any) -> Traced:
        return self._jitted(mesh_context.hardware.compiler_options).trace(mesh_context, *arguments)


def program(
    static: tuple[str, ...] = (), donate: tuple[str, ...] = ()
) -> Callable[[Callable[Concatenate[MeshContext, _P], _T]], Program[_P, _T]]:
    return lambda function: Program(function, static, donate)


def drop_programs_if_many() -> None:
    """JAX keeps every program for good, so a notebook that tries many sizes would run out of memory or of memory maps.

    Only our own programs are counted, which all hosts share. So the hosts drop them, and compile them again, together.
    """
    if len(_traced) > _MOST_KEPT:
        _traced.clear()
        jax.clear_caches()
