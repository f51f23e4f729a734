"""A sweep's variants. Those that differ only in hyperparameters form a group, which trains as one ensemble."""

import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from jaxcount import files
from jaxcount.config import plugins
from jaxcount.config.options import RunOptions
from jaxcount.config.training import INFERENCE_SETTINGS, OPTIMIZER_HYPERPARAMS
from jaxcount.data import Dataset
from jaxcount.errors import JaxcountError
from jaxcount.runs.directory import RunDirectory
from jaxcount.runs.manifest import MANIFEST, WEIGHTS, RunManifest
from jaxcount.runs.provenance import has_other_content
from jaxcount.runs.storage import save_arrays
from jaxcount.tasks.supervised import DatasetCache, JointTask, SupervisedTask, build_supervised_task
from jaxcount.training.runner import run_training

RUNS, UNFINISHED = "runs", "unfinished"
_PROCESS_TOKEN = os.urandom(16)


class Variant(NamedTuple):
    name: str
    task: SupervisedTask
    options: RunOptions
    run: Path
    """Named by a hash of everything that determines the weights, so that a changed variant is trained again."""
    group_key: str

    @property
    def is_trained(self) -> bool:
        return (self.run / MANIFEST).exists()


def build_variant(
    name: str,
    settings: Mapping[str, Any],
    dataset: Dataset,
    output_directory: Path,
    allow_code: bool,
    cache: DatasetCache,
) -> Variant:
    overrides = {key: value for key, value in settings.items() if key != "preset"}
    options = RunOptions.from_arguments(
        dataset.name, output_directory, overrides, {"allow_code": allow_code}, preset=settings.get("preset")
    )
    if options.optimizer:
        raise JaxcountError("a sweep's optimizer must be a built-in one; train with a custom one through jaxcount.fit")
    task = build_supervised_task(options, [dataset], cache)
    config, stored_settings, source = task.config, task.resolved.stored_settings, task.initial.source
    inputs = [
        task.manifest.training["digests"].encode(),
        *map(_read_plugin_source, filter(plugins.is_plugin_name, (*config.plugin_names, config.loss))),
        *(array.tobytes() for _, array in sorted(source.weights.items() if source else ())),
    ]
    loss_weights = [key for key in stored_settings if key.endswith("_weight")]
    # Variants that shared a time budget would each get fewer steps.
    per_member = () if config.minutes else (*OPTIMIZER_HYPERPARAMS, *INFERENCE_SETTINGS, *loss_weights)
    shared_settings = {key: value for key, value in stored_settings.items() if key not in per_member}
    group_key = _compute_digest([shared_settings, config.model.model_dump(), "bayes" in config.loss_weights], inputs)
    slug = re.sub(r"[^\w.]+", "-", name, flags=re.ASCII).strip("-.")[:60]
    run = output_directory / RUNS / f"{slug}_{_compute_digest([name, stored_settings], inputs)}"
    if (run / MANIFEST).exists() and has_other_content(RunManifest.read(run), cache.content_digest):
        run = run.with_name(f"{run.name}_{cache.content_digest}")
    return Variant(name, task, options, run, group_key)


def train_variant_group(variants: Sequence[Variant]) -> None:
    """Trains or resumes `variants`, which share a `group_key`, and saves an ordinary run for each."""
    options = replace(variants[0].options, resume=True, overwrite=True, start_time=time.monotonic())
    path = options.output_directory / UNFINISHED / _compute_digest([variant.run.name for variant in variants], [])
    task = JointTask([variant.task for variant in variants])
    with RunDirectory.lock(path, may_exist=True) as directory:
        joint_result = run_training(task, directory, options)
    for variant, result in zip(variants, task.split_result(joint_result), strict=True):
        with files.write_atomically(variant.run) as staging:
            save_arrays(staging / WEIGHTS, result.weights)
            result.manifest.write(staging)
    files.remove_atomically(path)


def _read_plugin_source(name: str) -> bytes:
    """Returns the file that defines plugin `name`.

    No file identifies a plugin from a notebook, a closure or a `partial`, so only this process reuses its runs.
    """
    plugin, (module, _, attribute) = plugins.load_plugin(name), name.partition(":")
    is_importable = getattr(sys.modules.get(module), attribute, None) is plugin
    return (is_importable and plugins.read_plugin_source(name)) or _PROCESS_TOKEN


def _compute_digest(description: Any, contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join([json.dumps(description, sort_keys=True).encode(), *contents])).hexdigest()[:10]
