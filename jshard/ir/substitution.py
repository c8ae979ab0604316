"""Replace primitives wherever a function uses them, even in a `cond` or a custom derivative."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax.extend import core, source_info_util

from jshard.ir.program import Loop, Program


def inside(name: str, params: Mapping[str, Any]) -> list[Any]:
    """The equations that an operation holds, and that are left to XLA to partition."""
    bodies = () if name in ("shard_map", "pallas_call") else core.jaxprs_in_params(params)
    return [equation for body in bodies for equation in body.eqns]


@dataclasses.dataclass(frozen=True)
class Substitution:
    # By the name of a primitive with one result: replacement(params, *operands).
    replacements: Mapping[str, Callable[..., jax.Array]]

    def occurs_in(self, name: str, params: Mapping[str, Any]) -> bool:
        """Whether an operation is one of the primitives, or holds one."""
        is_held = any(self.occurs_in(x.primitive.name, x.params) for x in inside(name, params))
        return is_held or name in self.replacements

    def in_program(self, program: Program) -> Program:
        program = program.copy()
        for op in program.walk():
            if not isinstance(op.run, Loop) and self.occurs_in(op.name, op.params):
                op.run = self(op.run)
        return program

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
            results = core.jaxpr_as_fun(self._in_jaxprs(jaxpr))(*jax.tree.leaves(args))
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        return run

    def _in_jaxprs(self, x: Any) -> Any:
        if isinstance(x, core.Jaxpr):
            return x.replace(eqns=[self._in_equation(equation) for equation in x.eqns])
        if isinstance(x, core.ClosedJaxpr):
            return x.replace(jaxpr=self._in_jaxprs(x.jaxpr))
        return tuple(map(self._in_jaxprs, x)) if type(x) is tuple else x

    def _in_equation(self, equation: Any) -> Any:
        name = equation.primitive.name
        if not self.occurs_in(name, equation.params):
            return equation
        if name in self.replacements:
            return _as_call(equation, functools.partial(self._replace_one, equation))
        params = {key: self._in_jaxprs(x) for key, x in equation.params.items()}
        if name in ("custom_jvp_call", "custom_vjp_call"):
            return _as_call(equation, self._with_derivative(equation, params))
        return equation.replace(params=params)

    def _replace_one(self, equation: Any, *operands: jax.Array) -> list[jax.Array]:
        run = functools.partial(self.replacements[equation.primitive.name], equation.params)
        if jax.sharding.get_abstract_mesh().explicit_axes:
            run = jax.sharding.auto_axes(run, out_sharding=equation.outvars[0].aval.sharding.spec)
        return [run(*operands)]

    def _with_derivative(self, equation: Any, params: Mapping[str, Any]) -> Callable[..., Any]:
        """A custom rule is traced only when it is differentiated, so substitute in it then."""
        primitive, count = equation.primitive, params["num_consts"]

        def bind(params: Mapping[str, Any], *args: Any) -> Any:
            constants = jax.lax.stop_gradient(args[:count])
            return primitive.bind(*constants, *args[count:], **primitive.get_bind_params(params))

        original, primal = (functools.partial(bind, x) for x in (equation.params, params))
        if primitive.name == "custom_jvp_call":
            forward = jax.custom_jvp(lambda *args: primal(*args))
            forward.defjvp(self(functools.partial(jax.jvp, original)))
            return forward
        reverse = jax.custom_vjp(lambda *args: primal(*args))
        reverse.defvjp(self(functools.partial(jax.vjp, original)), self(lambda pull, y: pull(y)))
        return reverse


def _as_call(equation: Any, function: Callable[..., Iterable[jax.Array]]) -> Any:
    """An equation with the same variables and source line, which calls `function` instead."""

    def substituted(*operands: jax.Array) -> list[jax.Array]:
        return list(function(*operands))

    with source_info_util.user_context(equation.source_info.traceback), equation.ctx.manager:
        [call] = jax.make_jaxpr(jax.jit(substituted))(*(x.aval for x in equation.invars)).eqns
    return equation.replace(primitive=call.primitive, params=call.params)
