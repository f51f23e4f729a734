"""The sampler and loss of adaptation: supervision on the new images, and distillation on control images."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array

from jaxcount import ops
from jaxcount.input_pipeline.packing import PackedDataset
from jaxcount.input_pipeline.sampling import Example, Sampler
from jaxcount.models.network import Prediction
from jaxcount.tasks.adaptation.lora import AdaptedNetwork
from jaxcount.tasks.supervised_loss import SupervisedLoss
from jaxcount.training import losses
from jaxcount.training.trainer import LossTerms


class ExampleWithControl(NamedTuple):
    new: Example
    control: Array


class SubsetWithControls(NamedTuple):
    """Has the same array shapes for every subset of the new images, so that all folds share one compiled step."""

    new: PackedDataset
    controls: PackedDataset
    is_training: Any
    """A boolean for each image of `new`."""

    @classmethod
    def from_mask(cls, new: PackedDataset, controls: PackedDataset, is_training: np.ndarray) -> "SubsetWithControls":
        # Focused crops and pasted objects take their image from the focus points, so those are restricted too.
        points = new.focus_points[is_training[new.focus_points[:, 0]]]
        if not len(points):
            points = np.array([[is_training.argmax(), 0, 0]], new.focus_points.dtype)
        indices = np.arange(len(new.focus_points)) * len(points) // len(new.focus_points)
        return cls(new._replace(focus_points=points[indices]), controls, is_training)


@dataclass(frozen=True)
class ControlSampler:
    """Samples a labeled crop, and a crop of a random control image."""

    new_sampler: Sampler
    control_sampler: Sampler

    def __call__(self, data: SubsetWithControls, index: Array, key: Array) -> ExampleWithControl:
        """An `index` outside the training subset is replaced by a random index inside it."""
        new_key, image_key, control_key, index_key = jax.random.split(key, 4)
        substitute = jax.random.categorical(index_key, jnp.where(data.is_training, 0, -jnp.inf))
        index = jnp.where(data.is_training[index], index, substitute)
        control_index = jax.random.randint(image_key, (), 0, data.controls.image_count)
        control = self.control_sampler(data.controls, control_index, control_key)
        return ExampleWithControl(self.new_sampler(data.new, index, new_key), control.image)


@dataclass(frozen=True)
class DistillationLoss:
    """The supervised terms, and `locality`: the distance from the source network's outputs on the control images.

    Each tuple has one value per class.
    """

    supervised: SupervisedLoss
    factors: tuple[float, ...]
    """The source run's count factors, by which the targets are divided."""
    is_old: tuple[bool, ...]
    is_labeled: tuple[bool, ...]
    """Whether the new images have labels of the class. If not, the source network's output is its target."""

    def __call__(self, network: AdaptedNetwork, batch: ExampleWithControl) -> LossTerms:
        size, is_fully_labeled = len(batch.control), all(self.is_labeled)
        images = jnp.concatenate([batch.new.image, batch.control]).astype(self.supervised.dtype)
        factors, is_old, is_labeled = (jnp.array([[[each]]]) for each in (self.factors, self.is_old, self.is_labeled))
        adapted = network.adapted(images)
        source: Prediction = lax.stop_gradient(network.source(images[-size:] if is_fully_labeled else images))
        target = batch.new.density / factors
        if not is_fully_labeled:
            target = jnp.where(is_labeled, target, ops.change_stride(source.density[:size] * is_old, target.shape[1]))

        new_prediction = jax.tree.map(lambda x: x[:size], adapted)
        terms = self.supervised.compute_terms(network.adapted, [], new_prediction, batch.new._replace(density=target))
        student, teacher = adapted.ungated[size:], (source.ungated * is_old)[-size:]
        stride = images.shape[1] // teacher.shape[1]
        locality = losses.poisson_loss(student, teacher) + losses.block_count_loss(student, teacher, stride)
        if adapted.occupied_logit is not None and source.occupied_logit is not None:
            occupancy = jax.nn.sigmoid(source.occupied_logit[-size:]) * is_old
            locality += optax.sigmoid_binary_cross_entropy(adapted.occupied_logit[size:], occupancy).sum((1, 2, 3))
        return terms | {"locality": locality}
