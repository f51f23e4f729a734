"""An ONNX graph builder with constant folding and symbolic dimensions."""

import ast
import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from jaxcount.ops.resize import Dimension

OPSET = 18

# Evaluating these at run time keeps the file small.
_UNFOLDED_OPERATORS = ("Expand", "SequenceEmpty")
_DIMENSION_OPERATORS = {"Mult": "Mul", "floordiv": "Div", "mod": "Mod", "max": "Max", "min": "Min"}


@dataclass(frozen=True)
class Tensor:
    """A graph input or a node output: a value that is known only at run time."""

    name: str


type Value = Any
"""A `Tensor`, or a constant that `np.asarray` accepts."""


class GraphBuilder:
    """`graph.Add(a, b)` adds an `Add` node and returns its output. Every ONNX operator has such a method."""

    def __init__(self, parent: "GraphBuilder | None" = None) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[tuple, onnx.TensorProto] = {}
        self._ids: itertools.count = parent._ids if parent else itertools.count()
        self._scope: jax.export.SymbolicScope = parent._scope if parent else jax.export.SymbolicScope()
        self._dimensions: dict[str, Value] = dict(parent._dimensions) if parent else {}

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        if not onnx.defs.has(operator):
            raise AttributeError(operator)
        return lambda *inputs, **attributes: self.add_node(operator, inputs, attributes)

    def add_node(self, operator: str, inputs: Sequence[Value], attributes: dict[str, Any], name: str = "") -> Value:
        """Returns the output of a new node, or its value if all `inputs` are constants.

        Args:
            name: Prefix of the node's name, which a runtime prints when the node fails. Defaults to `operator`.
        """
        if operator not in _UNFOLDED_OPERATORS and not any(isinstance(value, Tensor) for value in inputs):
            feeds = {str(index): np.asarray(value) for index, value in enumerate(inputs)}
            node = helper.make_node(operator, list(feeds), ["result"], **attributes)
            (result,) = ReferenceEvaluator(node, opsets={"": OPSET}).run(None, feeds)
            return np.asarray(result)
        output = self._create_tensor(name or operator)
        input_names = [self._get_input_name(value) for value in inputs]
        self._nodes.append(helper.make_node(operator, input_names, [output.name], output.name, **attributes))
        return output

    def cast(self, value: Value, dtype: Any) -> Value:
        return self.Cast(value, to=get_element_type(dtype))

    def reduce_pair_and(self, pair: Value) -> Value:
        """Returns whether both elements of a boolean tensor of shape (2,) are true."""
        return self.And(self.Gather(pair, 0), self.Gather(pair, 1))

    def to_dimension(self, scalar: Value) -> Dimension:
        """Returns a JAX symbolic dimension that stands for a positive int64 `scalar`."""
        self._dimensions[name := self._create_tensor("size").name] = scalar
        return jax.export.symbolic_shape(name, scope=self._scope)[0]

    def to_scalar(self, dimension: Dimension) -> Value:
        """Returns the int64 value of an expression of dimensions from `to_dimension`."""
        if not jax.export.is_symbolic_dim(dimension):
            return np.int64(dimension)
        # The string form is JAX's only public view of the structure of a symbolic dimension.
        return self._lower_expression(ast.parse(str(dimension).replace("^", "**"), mode="eval").body)

    def to_vector(self, dimensions: Sequence[Dimension]) -> Value:
        """Returns the values of `dimensions` as a 1-D int64 tensor."""
        if not any(map(jax.export.is_symbolic_dim, dimensions)):
            return np.array(dimensions, np.int64)
        return self.Concat(*[self.Unsqueeze(self.to_scalar(dimension), [0]) for dimension in dimensions], axis=0)

    def add_conditional(self, condition: Value, if_true: "Branch", if_false: "Branch") -> Value:
        """Adds an `If` node. Each branch function builds its result in the subgraph that it receives."""

        def build_branch(branch: Branch) -> onnx.GraphProto:
            subgraph = GraphBuilder(self)
            return subgraph._build_subgraph([], [branch(subgraph)])

        return self.If(condition, then_branch=build_branch(if_true), else_branch=build_branch(if_false))

    def add_concat_loop(self, count: Value, body: Callable[["GraphBuilder", Value], Value], axis: int) -> Value:
        """Concatenates the float32 results of `body(subgraph, index)` for each index in `range(count)`."""
        subgraph = GraphBuilder(self)
        index, condition, results = map(self._create_tensor, ("index", "condition", "results"))
        inputs = [
            helper.make_tensor_value_info(index.name, onnx.TensorProto.INT64, []),
            helper.make_tensor_value_info(condition.name, onnx.TensorProto.BOOL, []),
            helper.make_tensor_sequence_value_info(results.name, onnx.TensorProto.FLOAT, None),
        ]
        loop = subgraph._build_subgraph(inputs, [condition, subgraph.SequenceInsert(results, body(subgraph, index))])
        return self.ConcatFromSequence(self.Loop(count, True, self.SequenceEmpty(), body=loop), axis=axis)

    def add_output(self, name: str, value: Tensor, dtype: Any, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
        self._nodes.append(helper.make_node("Identity", [value.name], [name], name))
        return helper.make_tensor_value_info(name, get_element_type(dtype), shape)

    def build_graph(self, name: str, inputs: list, outputs: list) -> onnx.GraphProto:
        return helper.make_graph(self._nodes, name, inputs, outputs, list(self._constants.values()))

    def _build_subgraph(self, inputs: list, results: list[Value]) -> onnx.GraphProto:
        outputs = [helper.make_empty_tensor_value_info(self.Identity(result).name) for result in results]
        return self.build_graph(self._create_tensor("body").name, inputs, outputs)

    def _lower_expression(self, expression: ast.expr) -> Value:
        if (text := ast.unparse(expression)) in self._dimensions:
            return self._dimensions[text]
        match expression:
            case ast.Constant(number):
                return np.int64(number)  # type: ignore[arg-type]
            case ast.UnaryOp(ast.USub(), operand):
                value = self.Neg(self._lower_expression(operand))
            case ast.BinOp(left, operator, right):
                value = self._lower_binary_operation(type(operator).__name__, left, right)
            case ast.Call(ast.Name(function), [left, right]):
                value = self._lower_binary_operation(function, left, right)
            case _:
                raise NotImplementedError(f"no ONNX lowering for the dimension {text}")
        self._dimensions[text] = value
        return value

    def _lower_binary_operation(self, name: str, left: ast.expr, right: ast.expr) -> Value:
        a, b = self._lower_expression(left), self._lower_expression(right)
        if name == "floordiv":  # ONNX's Div truncates toward zero, but its Mod matches Python's.
            a = self.Sub(a, self.Mod(a, b))
        return self.add_node(_DIMENSION_OPERATORS.get(name, name), [a, b], {})

    def _get_input_name(self, value: Value) -> str:
        """Returns the tensor name of `value`. Equal constants share one initializer."""
        if value is None:  # An omitted optional input.
            return ""
        if isinstance(value, Tensor):
            return value.name
        array = np.asarray(value)
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, self._create_tensor("constant").name)
        return self._constants[key].name

    def _create_tensor(self, prefix: str) -> Tensor:
        return Tensor(f"{prefix}_{next(self._ids)}")


type Branch = Callable[[GraphBuilder], Value]


def get_element_type(dtype: Any) -> int:
    """Returns the `onnx.TensorProto` data type of a NumPy `dtype`."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
