"""A network's graph without its weights, for use under plain `jax.jit` and `jax.vmap`, and its size and FLOPs."""

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import Jaxpr

from jaxcount.config import plugins
from jaxcount.config.model import PATCH_SIZE, Extents, ModelConfig, Weights
from jaxcount.data.sample import STRIDE
from jaxcount.models.network import Network

MAX_UNTILED_SIDE, TILE_SIDE = 4096, 2048
"""A backbone or decoder with large feature maps declares lower values, so that a tile needs well under 1 GiB."""


class FunctionalModel:
    """An NNX graph definition and the shapes of its weights. RNG state is not among the weights."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        network = nnx.eval_shape(lambda: Network(config, nnx.Rngs(0)))
        network.eval()
        self._graph = nnx.graphdef(network)
        rng_state, state = nnx.state(network, nnx.RngState, ...)
        with jax.ensure_compile_time_eval():
            self._rng_state = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), rng_state)
        self._tree = jax.tree.structure(state)
        self.shapes = {name: leaf.shape for name, leaf in get_weights(network).items()}
        self.parameters = frozenset(_flatten_state(nnx.state(network, nnx.Param)))
        """The names of the trainable weights."""
        self.statistics = self.shapes.keys() - self.parameters
        """The names of the other weights, such as batch-norm statistics."""
        self.early_layers = tuple(f"backbone.{layer}" for layer in getattr(network.backbone, "early", ()))
        """The layers that `freeze = "early"` excludes from training."""
        parts = [
            part for part in (network.backbone, network.fusion, network.decoder, network.gate, network.flow) if part
        ]
        self.extents = Extents(
            multiple=max(STRIDE, network.backbone.levels[-1].stride, *(getattr(part, "multiple", 1) for part in parts)),
            receptive_margin=sum(
                getattr(part, "receptive_margin", math.inf) for part in parts if part is not network.flow
            ),
            largest_side=min(getattr(part, "largest_side", MAX_UNTILED_SIDE) for part in parts),
            tile_side=min(getattr(part, "tile_side", TILE_SIDE) for part in parts),
        )
        if config.plugin_names:
            self._check_output_shape(network)

    def _check_output_shape(self, network: Network) -> None:
        side, config = 4 * max(PATCH_SIZE, self.extents.multiple), self.config
        images = jax.ShapeDtypeStruct((2, side, side, 3), np.float32)
        logits = jax.eval_shape(
            lambda w, x: (member := self.build_network(w)).decoder(member.backbone(x)), get_weights(network), images
        )
        outputs = config.embedding if network.head else config.outputs
        strides = (2**power for power in range(self.extents.multiple.bit_length()))
        if logits.shape not in [(2, side // stride, side // stride, outputs) for stride in strides]:
            raise ValueError(
                f"images of shape {images.shape} gave {logits.shape}, not {outputs} channels at a stride that is a "
                f"power of two, up to {self.extents.multiple}"
            )

    def build_network(self, weights: Weights) -> Network:
        """Returns the network in evaluation mode, given one member's `weights`, without an ensemble axis."""
        state = jax.tree.unflatten(self._tree, [weights[name] for name in self.shapes])
        return nnx.merge(self._graph, state, self._rng_state, copy=True)

    def init_variables(self, seeds: Sequence[int], given: Mapping[str, np.ndarray]) -> Weights:
        """Returns an ensemble's weights: those `given`, and random values from each seed for the others."""

        # It runs once per member, and optimizing it would take seconds.
        @partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
        def init_member(seed: jax.Array) -> Weights:
            weights = get_weights(Network(self.config, nnx.Rngs(jax.random.key(seed))))
            return {name: value for name, value in weights.items() if name not in given}

        members = [init_member(np.uint32(seed)) for seed in seeds]
        return {**given, **{name: np.stack([member[name] for member in members]) for name in members[0]}}


@cache
def get_functional_model(config: ModelConfig) -> FunctionalModel:
    """Returns one object for equal configs, so that they share compiled functions."""
    with plugins.wrap_plugin_errors(*config.plugin_names):
        return FunctionalModel(config)


def get_weights(network: nnx.Module) -> Weights:
    """Returns the variables of `network` by dotted path, except RNG state."""
    return _flatten_state(nnx.state(network, nnx.Not(nnx.RngState)))


def _flatten_state(state: Any) -> Weights:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def count_parameters(model: FunctionalModel) -> int:
    """Returns the number of trainable scalars in one member."""
    return sum(math.prod(model.shapes[name]) for name in model.parameters)


def count_flops(model: FunctionalModel, size: tuple[int, int]) -> int:
    """Returns twice the multiplications in direct convolutions and matmuls, per image or video frame of `size`."""

    def predict_density(weights: dict[str, jax.Array], images: jax.Array) -> jax.Array:
        network = model.build_network(weights)
        return network.decode(network.fuse([network.backbone(images)] * model.config.frames)).density

    # With a symbolic batch size, each convolution is traced as the plain primitive.
    (batch,) = jax.export.symbolic_shape("batch")
    sides = (side + -side % model.extents.multiple for side in size)
    weights = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in model.shapes.items()}
    traced = jax.make_jaxpr(predict_density)(weights, jax.ShapeDtypeStruct((batch, *sides, 3), np.float32))
    return int(2 * _count_multiplications(traced.jaxpr) // batch)


def _count_multiplications(jaxpr: Jaxpr) -> Any:
    total = 0
    for equation in jaxpr.eqns:
        shapes = [getattr(atom.aval, "shape", ()) for atom in (*equation.invars, *equation.outvars)]
        dimensions: Any = equation.params.get("dimension_numbers")
        if equation.primitive.name == "conv_general_dilated":
            total += math.prod(shapes[-1]) * math.prod(shapes[1]) // shapes[1][dimensions.rhs_spec[0]]
        elif equation.primitive.name == "dot_general":
            total += math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in dimensions[0][0])
        elif inner := equation.params.get("jaxpr") or equation.params.get("call_jaxpr"):
            total += equation.params.get("length", 1) * _count_multiplications(getattr(inner, "jaxpr", inner))
    return total
