"""Compares a stored run's settings and data with those of a requested run."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from jaxcount.data import Sample
from jaxcount.errors import wrap_read_errors
from jaxcount.runs.manifest import RunManifest

CONTENT_DIGEST, CUSTOM_OPTIMIZER = "content_digest", "custom_optimizer"
"""Optional keys of the manifest's `training` record."""


def compute_content_digest(samples: Iterable[Sample]) -> str:
    """Hashes what `Sample.digest` omits: the encoded images, their ignored regions and the class of each point.

    The order of `samples` has no effect.
    """
    return hashlib.sha256(b"".join(sorted(map(_hash_sample, samples)))).hexdigest()[:16]


def has_other_content(stored: RunManifest, content_digest: str) -> bool:
    return stored.training.get(CONTENT_DIGEST, content_digest) != content_digest


def list_differences(stored: RunManifest, expected: RunManifest) -> list[str]:
    """Returns the reasons why `stored` is not the run that `expected` describes, or an empty list."""
    old, new = stored.training, expected.training
    if "recipe" not in old:
        return ["it was converted, not trained"]
    differences = [
        f"{name} was {old['recipe'][name]}, not {value}"
        for name, value in new["recipe"].items()
        if old["recipe"].get(name, value) != value
    ]
    if old["digests"] != new["digests"]:
        differences.append(f"the data differ from what {', '.join(old['data'])} held")
    if differences:
        return differences
    if old.get(CUSTOM_OPTIMIZER) != new.get(CUSTOM_OPTIMIZER):
        if CUSTOM_OPTIMIZER not in old:
            return [f"its optimizer was the built-in {old['recipe']['optimizer']}, not a custom one"]
        return [
            "it was trained with a custom optimizer; pass the same one, with the same hyperparameters and versions "
            "of JAX and Optax, as jaxcount.fit(optimizer=...)"
        ]
    # A complete run is loaded by its `model`, so that field must not name code that the settings do not.
    if stored.model.plugin_names != expected.model.plugin_names:
        return [f"its model is {stored.model.backbone} + {stored.model.decoder}, which its settings do not specify"]
    if old["training_images"] != new["training_images"]:
        return [f"its training split had {old['training_images']} images, not {new['training_images']}"]
    if has_other_content(stored, new[CONTENT_DIGEST]):
        return [f"the image files or their classes differ from what {', '.join(old['data'])} held"]
    return []


def _hash_sample(sample: Sample) -> bytes:
    digest = hashlib.sha256(json.dumps([sample.digest, sample.classes]).encode())
    with wrap_read_errors(sample.image.name, "an image"):
        source = sample.image.get_contents()
        if isinstance(source, Path):
            digest.update(source.read_bytes())
        else:
            digest.update(source if isinstance(source, bytes) else source.tobytes())
        if sample.image.ignored:
            digest.update(sample.image.ignored().tobytes())
    return digest.digest()
