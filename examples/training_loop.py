"""A training loop written from the parts in `jaxcount.functional`, on synthetic images."""

import jax
import numpy as np
import optax

from jaxcount import functional
from jaxcount.data import Sample, synthetic


def stack_samples(samples: list[Sample]) -> tuple[np.ndarray, np.ndarray]:
    images = np.stack([sample.image.read_pixels() for sample in samples]) / np.float32(255)
    targets = np.stack([functional.render_density(sample.points, sample.image.size) for sample in samples])
    return images, targets


def main(total_steps: int = 300, member_count: int = 2, batch_size: int = 8) -> dict[str, np.ndarray]:
    dataset = synthetic.generate_flock((160, 16, 0))
    images, targets = stack_samples(dataset.train)
    validation_images, validation_targets = stack_samples(dataset.validation)

    model = functional.create_model(backbone="tiny", decoder="baseline")
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, total_steps))
    state = functional.init(model, optimizer, seeds=member_count)

    rng, key = np.random.default_rng(0), jax.random.key(0)
    for step in range(1, total_steps + 1):
        key, augment_key, dropout_key = jax.random.split(key, 3)
        indices = rng.choice(len(images), batch_size, replace=False)
        batch = functional.augment(augment_key, images[indices], targets[indices], crop=64, brightness=0.2)
        state, losses = functional.train_step(model, optimizer, state, dropout_key, *batch)
        if step % 100 == 0:
            print(f"step {step}: each member's loss {losses.total}")

    result = functional.eval_step(model, state, validation_images)
    return functional.compute_metrics(result.counts, validation_targets.sum((1, 2)))


if __name__ == "__main__":
    print("each member's validation MAE:", main()["mae"])
