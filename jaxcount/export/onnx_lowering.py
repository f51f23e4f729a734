"""Lowers the jaxpr of a JAX function to ONNX nodes, so that no model needs a second definition."""

import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxcount.export.onnx_graph import GraphBuilder, Value
from jaxcount.ops.resize import Dimension

Operand = tuple[Value, Sequence[Dimension], Any]
"""A value, its shape and its dtype."""

# Primitives and jitted functions that map to one ONNX operator with the same operands.
OPERATORS = {
    "abs": "Abs", "add": "Add", "and": "And", "div": "Div", "eq": "Equal", "erf": "Erf", "exp": "Exp",
    "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "logistic": "Sigmoid", "lt": "Less", "max": "Max",
    "min": "Min", "mul": "Mul", "neg": "Neg", "pow": "Pow", "relu": "Relu", "softplus": "Softplus", "sqrt": "Sqrt",
    "sub": "Sub", "copy": "Identity", "stop_gradient": "Identity",
}  # fmt: skip
TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def lower_function(graph: GraphBuilder, function: Callable[..., jax.Array], *operands: Operand) -> Value:
    """Adds the nodes of `function(*operands)` to `graph`, and returns its one result.

    Raises:
        NotImplementedError: `function` uses a primitive that has no lowering.
    """
    jaxpr = jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct(shape, dtype) for _, shape, dtype in operands])
    (result,) = _lower_jaxpr(graph, jaxpr, [value for value, _, _ in operands])
    return result


def _lower_jaxpr(graph: GraphBuilder, closed_jaxpr: ClosedJaxpr, arguments: list[Value]) -> list[Value]:
    jaxpr = closed_jaxpr.jaxpr
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*map(np.asarray, closed_jaxpr.consts), *arguments], strict=True)
    )

    def read_atom(atom: Any) -> Value:
        dtype = atom.aval.dtype
        return np.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        name, inputs = equation.primitive.name, list(map(read_atom, equation.invars))
        inner_jaxpr: Any = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
        if name == "jit" and equation.params["name"] in ("relu", "softplus"):
            results = [graph.add_node(OPERATORS[equation.params["name"]], inputs, {})]
        elif name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            results = _lower_jaxpr(graph, inner_jaxpr, inputs)
        else:
            results = [_lower_primitive(graph, equation, inputs)]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_atom, jaxpr.outvars))


def _lower_primitive(graph: GraphBuilder, equation: JaxprEqn, inputs: list[Value]) -> Value:
    name, params, x = equation.primitive.name, equation.params, inputs[0] if inputs else None
    shapes = [atom.aval.shape for atom in equation.invars]  # type: ignore[attr-defined]
    output: Any = equation.outvars[0].aval
    one = np.ones((), output.dtype)
    match name:
        case _ if name in OPERATORS:
            return graph.add_node(OPERATORS[name], inputs, {})
        case "ne":
            return graph.Not(graph.Equal(*inputs))
        case "erfc":
            return graph.Sub(one, graph.Erf(x))
        case "rsqrt":
            return graph.Reciprocal(graph.Sqrt(x))
        case "square":
            return graph.Mul(x, x)
        case "select_n":
            _, if_false, if_true = inputs
            return graph.Where(x, if_true, if_false)
        case "convert_element_type":
            return graph.cast(x, output.dtype)
        case "dim_as_value":
            return graph.cast(graph.to_scalar(params["dim"]), output.dtype)
        case "reduce_sum" | "reduce_max":
            axes: Any = np.array(params["axes"], np.int64)
            return graph.add_node(name.title().replace("_", ""), [x, axes], {"keepdims": 0, "noop_with_empty_axes": 1})
        case "iota":
            indices = graph.cast(graph.Range(0, graph.to_scalar(output.shape[params["dimension"]]), 1), output.dtype)
            return _lower_broadcast(
                graph, indices, [output.shape[params["dimension"]]], [params["dimension"]], output.shape
            )
        case "broadcast_in_dim":
            return _lower_broadcast(graph, x, shapes[0], params["broadcast_dimensions"], output.shape)
        case "reshape" | "squeeze" if not params.get("dimensions") or name == "squeeze":
            return graph.Reshape(x, graph.to_vector(output.shape))
        case "transpose":
            return graph.Transpose(x, perm=params["permutation"])
        case "concatenate":
            return graph.Concat(*inputs, axis=params["dimension"])
        case "stack":
            return graph.Concat(*[graph.Unsqueeze(part, [params["axis"]]) for part in inputs], axis=params["axis"])
        case "rev":
            axes = list(params["dimensions"])
            return graph.Slice(x, [-1] * len(axes), [np.iinfo(np.int64).min] * len(axes), axes, [-1] * len(axes))
        case "slice":
            starts, stops = graph.to_vector(params["start_indices"]), graph.to_vector(params["limit_indices"])
            return graph.Slice(x, starts, stops, np.arange(output.ndim), params["strides"] or [1] * output.ndim)
        case "gather" if len(shapes[1]) == 1:  # A slice of symbolic size is traced as a one-window gather.
            axes = list(params["dimension_numbers"].start_index_map)
            starts, sizes = graph.cast(inputs[1], np.int64), [params["slice_sizes"][axis] for axis in axes]
            window = graph.Slice(x, starts, graph.Add(starts, graph.to_vector(sizes)), axes)
            return graph.Reshape(window, graph.to_vector(output.shape))
        case "pad" if not any(interior for _, _, interior in params["padding_config"]):
            before, after, _ = zip(*params["padding_config"], strict=True)
            return graph.Pad(x, graph.to_vector(before + after), inputs[1])
        case "dot_general":
            return graph.Einsum(
                *inputs, equation=_format_einsum_equation(len(shapes[0]), len(shapes[1]), params["dimension_numbers"])
            )
        case "conv_general_dilated":  # NHWC and HWIO.
            y = graph.Conv(
                graph.Transpose(x, perm=TO_NCHW),
                graph.Transpose(inputs[1], perm=(3, 2, 0, 1)),
                strides=params["window_strides"],
                dilations=params["rhs_dilation"],
                pads=_flatten_padding(params["padding"]),
                group=params["feature_group_count"],
            )
            return graph.Transpose(y, perm=TO_NHWC)
        case "reduce_window_max":
            y = graph.MaxPool(
                graph.Transpose(x, perm=TO_NCHW),
                kernel_shape=params["window_dimensions"][1:3],
                strides=params["window_strides"][1:3],
                pads=_flatten_padding(params["padding"][1:3]),
            )
            return graph.Transpose(y, perm=TO_NHWC)
    raise NotImplementedError(f"no ONNX lowering for {equation}")


def _lower_broadcast(
    graph: GraphBuilder, x: Value, shape: Sequence[Dimension], axes: Sequence[int], target: Sequence[Dimension]
) -> Value:
    if new_axes := [axis for axis in range(len(target)) if axis not in axes]:
        x = graph.Unsqueeze(x, new_axes)
    lengths = dict(zip(axes, shape, strict=True))
    has_target_shape = all(lengths.get(axis, 1) == length for axis, length in enumerate(target))
    return x if has_target_shape else graph.Expand(x, graph.to_vector(target))


def _format_einsum_equation(left_rank: int, right_rank: int, dimension_numbers: tuple) -> str:
    (left_contracting, right_contracting), (left_batch, right_batch) = dimension_numbers
    left = string.ascii_lowercase[:left_rank]
    shared = {
        b: left[a] for a, b in zip((*left_contracting, *left_batch), (*right_contracting, *right_batch), strict=True)
    }
    right = "".join(shared.get(axis, string.ascii_lowercase[left_rank + axis]) for axis in range(right_rank))
    result = [left[axis] for axis in left_batch] + [letter for letter in left + right if letter not in shared.values()]
    return f"{left},{right}->{''.join(result)}"


def _flatten_padding(padding: Sequence[tuple[int, int]]) -> list[int]:
    return [int(pair[end]) for end in (0, 1) for pair in padding]
