"""`jax.jit` for the engine's programs, which are compiled with their hardware's options."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import jax
from jax.stages import Traced, Wrapped

from gzero_jax.engine.mesh.context import MeshContext

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Program(Generic[_P, _T]):
    """A jitted function whose first argument is a static `MeshContext`."""

    def __init__(
        self, function: Callable[Concatenate[MeshContext, _P], _T], static: tuple[str, ...], donate: tuple[str, ...]
    ) -> None:
        @functools.cache
        def jitted(options: tuple[tuple[str, Any], ...]) -> Wrapped:
            names = ("mesh_context", *static)
            return jax.jit(function, static_argnames=names, donate_argnames=donate, compiler_options=dict(options))

        self._jitted = jitted

    def __call__(self, mesh_context: MeshContext, *arguments: _P.args, **keywords: _P.kwargs) -> _T:
        return self._jitted(mesh_context.hardware.compiler_options)(mesh_context, *arguments, **keywords)

    def trace(self, mesh_context: MeshContext, *arguments: Any) -> Traced:
        return self._jitted(mesh_context.hardware.compiler_options).trace(mesh_context, *arguments)


def program(
    static: tuple[str, ...] = (), donate: tuple[str, ...] = ()
) -> Callable[[Callable[Concatenate[MeshContext, _P], _T]], Program[_P, _T]]:
    return lambda function: Program(function, static, donate)
