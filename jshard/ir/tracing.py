"""From a function to a Program. All that depends on the form of JAX's jaxprs is here."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.sharding import AbstractMesh, NamedSharding

from jshard.ir import explicit
from jshard.ir.marks import LAYER, RANGES, role_in
from jshard.ir.program import Checkpoint, Loop, Op, Program, Value, barrier, single
from jshard.utils.trees import PyTree

_CALLS = ("closed_call", "core_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call")
_AXIS_EFFECT = "NamedAxisEffect"  # It only records that a collective names an axis.


class _Context(NamedTuple):
    scope: Any
    is_final: bool
    is_backward: bool = False
    auto_mesh: AbstractMesh | None = None
    keeps_marks: bool = False
    opens_checkpoints: bool = False
    tracebacks: tuple[Any, ...] = ()

    def enter(self, source: Any) -> "_Context":
        is_backward, names = self.is_backward, source.name_stack
        for entry in names.stack:
            if entry.name in ("transpose", "rematted_computation"):
                is_backward = entry.name == "transpose"
        tracebacks = (source.traceback, *self.tracebacks)
        return self._replace(
            scope=self.scope + names, is_backward=is_backward, tracebacks=tracebacks
        )

    def in_body(self) -> "_Context":
        return self._replace(scope=source_info_util.new_name_stack())


@dataclasses.dataclass(frozen=True)
class Traced:
    jaxpr: Any
    output_shapes: PyTree
    auto_mesh: AbstractMesh | None = None  # to run on, if it was traced on Explicit axes

    def evaluate(self, *arrays: Any) -> PyTree:
        """The function's result for flattened arguments, without tracing it again."""
        run = self.program(is_final=True) if self.auto_mesh else core.jaxpr_as_fun(self.jaxpr)
        return self.unflatten(run(*arrays))

    def unflatten(self, outputs: Sequence[Any]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.output_shapes), outputs)

    def program(
        self, *, is_final: bool = False, keeps_marks: bool = False, opens_checkpoints: bool = False
    ) -> Program:
        """A new Program of the flattened arguments and results, with calls inlined.

        One that `is_final` will not be differentiated, so custom derivatives are inlined too.
        """
        scope = source_info_util.new_name_stack()
        context = _Context(scope, is_final, False, self.auto_mesh, keeps_marks, opens_checkpoints)
        return _convert(self.jaxpr, context)

    @property
    def has_marks(self) -> bool:
        calls = (e for e in _equations(self.jaxpr) if e.primitive is core.primitives.jit_p)
        return any(role_in(e.params["name"]) == LAYER for e in calls)

    @property
    def names(self) -> set[str]:
        """The labels given by `checkpoint_name`."""
        return {e.params["name"] for e in _equations(self.jaxpr) if e.primitive.name == "name"}

    @property
    def has_leaked_tracer(self) -> bool:
        """JAX takes one for a constant, and objects only when the program runs."""
        return _has_leaked_tracer(_constants(self.jaxpr))

    @property
    def has_remat(self) -> bool:
        return any(e.primitive is core.primitives.remat_p for e in _equations(self.jaxpr))


def trace(function: Callable[..., PyTree], *args: PyTree) -> Traced:
    mesh = jax.sharding.get_abstract_mesh()
    auto = mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * len(mesh.axis_names))
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
    return Traced(jaxpr, shapes, auto if mesh.explicit_axes else None)


def _open(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Until jax 0.11 a jaxpr's constants were held by a wrapper."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    if "num_consts" in params:  # jax 0.10
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def _value(variable: Any) -> Value:
    dtype = getattr(variable.aval, "dtype", None)
    is_on_host = getattr(variable.aval, "memory_space", None) == jax.memory.Space.Host
    return Value(tuple(getattr(variable.aval, "shape", ())), dtype, is_on_host)


def _has_leaked_tracer(constants: Iterable[Any]) -> bool:
    live = []
    with core.take_current_trace() as trace:
        while trace is not None:
            live.append(trace)
            trace = getattr(trace, "parent_trace", None)
    tracers = (x for x in constants if isinstance(x, jax.core.Tracer))
    return any(x._trace not in live for x in tracers)


def are_same_call(a: Op, b: Op) -> bool:
    """Whether two calls of `jit` compute the same function of their operands."""
    first, second = a.params["jaxpr"], b.params["jaxpr"]
    if a.params["name"] != b.params["name"] or first is second:
        return a.params["name"] == b.params["name"]
    pairs = zip(_constants(first), _constants(second), strict=True)
    return str(first) == str(second) and all(x is y or np.array_equal(x, y) for x, y in pairs)


def _constants(closed: Any) -> Iterator[Any]:
    """Those that a jaxpr's text may leave out."""
    jaxpr, constants = _open(closed)
    yield from constants
    for equation in jaxpr.eqns:
        yield from (x.val for x in equation.invars if isinstance(x, core.Literal))
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else [value]:
                yield from _constants(inner) if hasattr(inner, "eqns") else ()


def body_of_shard_map(op: Op) -> Callable[..., Sequence[Any]]:
    """What each device runs, for a `shard_map` that checks no types.

    A body whose types were checked becomes a call as it is. Traced again with only some of them,
    its loops would find that their carries change type.
    """
    jaxpr, constants = _open(op.params["jaxpr"])
    if not op.params["check_vma"]:
        return functools.partial(jax.core.eval_jaxpr, jaxpr, constants)

    def body(*_: jax.Array) -> list[jax.Array]:
        return [jax.numpy.zeros(x.aval.shape, x.aval.dtype) for x in jaxpr.outvars]

    def run(*args: jax.Array) -> Sequence[Any]:
        [call] = jax.make_jaxpr(jax.jit(body))(*args).eqns
        return call.primitive.bind(
            *args, **{**call.params, "jaxpr": core.ClosedJaxpr(jaxpr, constants)}
        )

    return run


def inner_programs(op: Op) -> list[Program]:
    """The bodies of an operation that is not inlined, such as a `cond` or a `shard_map`."""
    if is_pallas_kernel(op.params):  # Its body is one tile's work, on references.
        return []
    context = _Context(source_info_util.new_name_stack(), True, op.is_backward)
    return [_convert(jaxpr, context) for jaxpr in core.jaxprs_in_params(op.params)]


def jax_function_of(op: Op) -> str:
    """The name of a function with a custom derivative, if it is JAX's own."""
    if op.name != "custom_jvp_call":
        return ""
    name, _, source = _open(op.params["call_jaxpr"])[0].debug_info.func_src_info.partition(" at ")
    return name if source.startswith(os.path.dirname(jax.__file__) + os.sep) else ""


def is_pallas_kernel(params: Mapping[str, Any]) -> bool:
    """Pallas has several primitives, by version and by backend. All have this parameter."""
    return "cost_estimate" in params


class PallasKernel(NamedTuple):
    name: str | None
    shapes: frozenset[tuple[int, ...]]  # of its operands and results
    cost: Any  # the `pallas.CostEstimate` that it declares, or None


def pallas_kernels(jaxpr: Any) -> list[PallasKernel]:
    return [
        PallasKernel(
            equation.params.get("name"),
            frozenset(_value(x).shape for x in (*equation.invars, *equation.outvars)),
            equation.params["cost_estimate"],
        )
        for equation in _equations(jaxpr)
        if is_pallas_kernel(equation.params)
    ]


def _convert(jaxpr: Any, context: _Context) -> Program:
    program = Program([_value(x) for x in _open(jaxpr)[0].invars], [], [], {})
    program.outputs = _inline(program, jaxpr, program.inputs, context)
    return program


def _inline(program: Program, closed: Any, args: Sequence[Value], outer: _Context) -> list[Value]:
    jaxpr, constants = _open(closed)
    values = dict(zip(jaxpr.invars, args, strict=True))

    def constant(variable: Any, content: Any) -> Value:
        value = _value(variable)
        mesh = outer.auto_mesh
        program.constants[value] = explicit.to_auto(mesh, content) if mesh else content
        return value

    def read(atom: Any) -> Value:
        return constant(atom, atom.val) if isinstance(atom, core.Literal) else values[atom]

    values.update((x, constant(x, c)) for x, c in zip(jaxpr.constvars, constants, strict=True))
    for equation in jaxpr.eqns:
        inputs, params = [read(x) for x in equation.invars], equation.params
        context, name = outer.enter(equation.source_info), equation.primitive.name
        if _is_plain_jit(equation) and not _stays_a_call(params["name"], outer.keeps_marks):
            outputs = _inline(program, params["jaxpr"], inputs, context)
        elif equation.primitive is core.primitives.remat_p and params["differentiated"]:
            inputs = _fence(program, inputs, params["prevent_cse"])
            outputs = _inline(program, params["jaxpr"], inputs, context)
        elif outer.is_final and equation.primitive is core.primitives.remat_p:
            outputs = _inline(program, params["jaxpr"], inputs, context)
        elif outer.is_final and name in _CALLS:
            outputs = _inline(program, params["call_jaxpr"], inputs, context)
        elif outer.is_final and name == "custom_vmap_call" and params["call"].eqns:
            # An empty one is there only for its rule, which a pipeline's map over stages needs.
            outputs = _inline(program, params["call"], inputs, context)
        elif outer.auto_mesh and explicit.is_cast(equation):
            outputs = inputs
        else:
            outputs = [_value(x) for x in equation.outvars]
            if equation.primitive is core.primitives.scan_p:
                run: Callable[..., Sequence[Any]] = Loop(
                    _convert(params["jaxpr"], context.in_body()),
                    *_scan_counts(params),
                    params["length"],
                    params["reverse"],
                    params["unroll"],
                )
            elif outer.opens_checkpoints and equation.primitive is core.primitives.remat_p:
                prevent_cse = bool(np.any(params["prevent_cse"]))
                run = Checkpoint(
                    _convert(params["jaxpr"], context.in_body()), params["policy"], prevent_cse
                )
            else:
                run = _rebind(equation, context)
            if name == "sharding_constraint" and context.scope.stack:
                params = {**params, "scope": context.scope.stack[-1].name}
            op = Op(name, inputs, outputs, run, params, is_backward=context.is_backward)
            op.tracebacks = context.tracebacks
            op.has_effects = any(x.__class__.__name__ != _AXIS_EFFECT for x in equation.effects)
            if not isinstance(run, Loop):
                op.origin = functools.partial(_origin, equation, context)
            program.ops.append(op)
        # The backward pass's layouts only mirror the types that the inputs were traced with.
        if outer.auto_mesh and not context.is_backward:
            spec = explicit.asked_layout(equation, context.scope)
            if spec is not None:
                outputs = [_constrained(program, outputs[0], NamedSharding(outer.auto_mesh, spec))]
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _constrained(program: Program, x: Value, sharding: NamedSharding) -> Value:
    constrain = functools.partial(jax.lax.with_sharding_constraint, shardings=sharding)
    program.ops.append(single("sharding_constraint", [x], Value(x.shape, x.dtype), constrain))
    program.ops[-1].params = {"sharding": sharding}
    return program.ops[-1].outputs[0]


def _stays_a_call(name: str, keeps_marks: bool) -> bool:
    role = role_in(name)
    return role == RANGES or (keeps_marks and role is not None)


def _is_plain_jit(equation: Any) -> bool:
    if equation.primitive is not core.primitives.jit_p:
        return False
    shardings = (*equation.params["in_shardings"], *equation.params["out_shardings"])
    return not any(isinstance(s, jax.sharding.Sharding) for s in shardings)


def _fence(program: Program, inputs: list[Value], prevent_cse: Any) -> list[Value]:
    """Keep what remat recomputes apart from the forward pass, as JAX's own lowering does."""
    flags = prevent_cse if isinstance(prevent_cse, tuple) else (prevent_cse,) * len(inputs)
    fenced = {x: Value(x.shape, x.dtype) for x, flag in zip(inputs, flags, strict=True) if flag}
    if fenced:
        program.ops.append(barrier(list(fenced), list(fenced.values())))
    return [fenced.get(x, x) for x in inputs]


def _origin(equation: Any, context: _Context) -> Any:
    names = source_info_util.current_name_stack() + context.scope
    return source_info_util.user_context(equation.source_info.traceback, name_stack=names)


def _rebind(equation: Any, context: _Context) -> Callable[..., Sequence[Any]]:
    primitive = equation.primitive

    def bind(params: Any, *args: Any) -> Sequence[Any]:
        result = primitive.bind(*args, **primitive.get_bind_params(params))
        return result if primitive.multiple_results else [result]

    def run(*args: Any) -> Sequence[Any]:
        with equation.ctx.manager:
            if context.auto_mesh:
                return explicit.bind_on(context.auto_mesh, equation, bind, args)
            return bind(equation.params, *args)

    return run
