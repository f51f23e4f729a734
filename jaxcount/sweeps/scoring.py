"""Splits the data of a sweep into folds, and scores its runs on them."""

import dataclasses
import hashlib
import json
import logging
import timeit
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from jaxcount import files
from jaxcount.data import Dataset, ImageSource, Sample, clips
from jaxcount.data.sample import get_canonical_split
from jaxcount.data.splitting import (
    GroupBy,
    find_leaks,
    get_group_name,
    group_samples,
    infer_group_by,
    split_group_kfold,
)
from jaxcount.errors import JaxcountError, wrap_read_errors
from jaxcount.evaluation.counts import CountResults, count_samples
from jaxcount.inference import loading
from jaxcount.inference.counter import Counter, compute_working_size
from jaxcount.models import functional_model
from jaxcount.models.functional_model import get_functional_model
from jaxcount.runs.manifest import RunManifest
from jaxcount.runs.provenance import compute_content_digest
from jaxcount.sweeps.config import SweepConfig

log = logging.getLogger(__name__)


DEFAULT_FOLD_COUNT = 5
"""A single hold-out is the first of this many folds."""
TIMED_IMAGE_COUNT = 8


class EvaluationSet(NamedTuple):
    """Samples that neither train nor calibrate the runs that are scored on them."""

    samples: list[Sample]
    groups: list[str]
    """The group of each sample. A group is one observation in confidence intervals."""
    content_digest: str

    @classmethod
    def from_samples(cls, samples: Sequence[Sample], by: GroupBy | None = None) -> "EvaluationSet":
        by = by or ("time" if clips.is_video_dataset(Dataset("", list(samples))) else "photo")
        return cls(list(samples), [get_group_name(sample, by) for sample in samples], compute_content_digest(samples))


class Fold(NamedTuple):
    """A training dataset, and the sets that its runs are scored on, by name."""

    dataset: Dataset
    evaluation_sets: dict[str, EvaluationSet]


class EvaluationPlan(NamedTuple):
    """The folds of a sweep, and a message for each leak between their training and evaluation images."""

    folds: list[Fold]
    leaks: list[str]

    @classmethod
    def from_config(
        cls, config: SweepConfig, dataset: Dataset, split: str | None, extra_sets: Mapping[str, Sequence[Sample]]
    ) -> "EvaluationPlan":
        """Splits `dataset`, and logs a warning for each leak.

        Args:
            split: The split to score on. Default: `config`'s folds, else the validation split, else a hold-out.
            extra_sets: Samples on which the runs of every fold are also scored, by name.
        """
        title, splits = _split_dataset(config, dataset, split)
        shared_sets = {name: EvaluationSet.from_samples(samples) for name, samples in extra_sets.items()}
        folds = [Fold(train_dataset, {title: scored} | shared_sets) for train_dataset, scored in splits]
        leaks = [
            f"In {name}, {leak}."
            for fold in folds
            for name, scored in fold.evaluation_sets.items()
            for leak in find_leaks([*fold.dataset.train, *fold.dataset.validation], scored.samples)
        ]
        for leak in leaks:
            log.warning("%s Errors on that set may be optimistic for every variant.", leak)
        return cls(folds, leaks)


def _split_dataset(
    config: SweepConfig, dataset: Dataset, split: str | None
) -> tuple[str, list[tuple[Dataset, EvaluationSet]]]:
    """Returns the name of the primary evaluation set, and each fold's training dataset and evaluation set."""
    validation, has_custom_split = [s for s in dataset.validation if s.is_labeled], config.folds or config.split_by
    if split and has_custom_split:
        raise JaxcountError("--split selects the images to score on, and so do folds and split_by; give only one")
    if split and get_canonical_split(split) == "train":
        raise JaxcountError("a sweep cannot be scored on the split that it trains on")
    if split and get_canonical_split(split) != "validation":
        return "test", [(dataset, EvaluationSet.from_samples(dataset.get_labeled_split(split)))]
    if split or (validation and not has_custom_split):
        scored = EvaluationSet.from_samples(dataset.get_labeled_split("validation"))
        return "validation", [(dataclasses.replace(dataset, validation=[]), scored)]

    pooled = dataclasses.replace(dataset, train=dataset.get_labeled_split("train") + validation, validation=[])
    by = config.split_by or infer_group_by(pooled)
    holdouts = split_group_kfold(pooled.train, config.folds or DEFAULT_FOLD_COUNT, by, seed=0)[: config.folds or 1]
    splits = []
    for holdout in holdouts:
        excluded = set(holdout)
        train_dataset = dataclasses.replace(pooled, train=[s for s in pooled.train if s not in excluded])
        # A single group gives no between-group variance, so its images are then the observations.
        has_several_groups = len(holdouts) > 1 or len(group_samples(holdout, by)) > 1
        splits.append((train_dataset, EvaluationSet.from_samples(holdout, by if has_several_groups else None)))
    return f"{len(holdouts)} folds by {by}" if config.folds else f"held out by {by}", splits


class ModelCosts(TypedDict):
    """The size of one ensemble member, and its operations and seconds per image."""

    parameters: int
    flops: float
    photo_seconds: float


def score_run(
    run_directory: Path, fold: Fold, plugin_names: Sequence[str]
) -> tuple[dict[str, CountResults], ModelCosts]:
    """Returns a run's results on each evaluation set of `fold`, and its costs. Both are cached in `run_directory`.

    Args:
        plugin_names: The plugins in the variant's settings. A stored run that names any other is rejected.
    """
    if unexpected := [name for name in RunManifest.read(run_directory).model.plugin_names if name not in plugin_names]:
        raise JaxcountError(f"{run_directory}: names a plugin ({unexpected[0]}) that its variant does not; delete it")
    load_counter = cache(lambda: loading.load_counter(run_directory, allow_code=True))

    def get_results(scored: EvaluationSet) -> CountResults:
        key = " ".join([scored.content_digest, *(sample.digest for sample in scored.samples)])
        stored = _load_or_compute(
            run_directory / f"counts-{hashlib.sha256(key.encode()).hexdigest()[:10]}.json",
            lambda: count_samples(load_counter(), scored.samples, context_frames=fold.dataset.unlabeled)._asdict(),
        )
        # Format 1 stored neither of these, and a sweep's summary reads neither.
        defaults = {"flagged": [False] * len(scored.samples), "scales": [np.nan] * len(scored.samples)}
        return CountResults(**{name: np.array(values) for name, values in (defaults | stored).items()})

    results = {name: get_results(scored) for name, scored in fold.evaluation_sets.items()}
    image = next(iter(fold.evaluation_sets.values())).samples[0].image
    return results, _load_or_compute(run_directory / "costs.json", lambda: _measure_costs(load_counter(), image))


def _measure_costs(counter: Counter, image: ImageSource) -> ModelCosts:
    manifest, frames = counter.manifest, [image.read_pixels()] * TIMED_IMAGE_COUNT
    model, size = (
        get_functional_model(manifest.model),
        compute_working_size(image, manifest.view.get_working_scale(image.size)),
    )
    # The first repetition may compile.
    seconds = min(timeit.repeat(lambda: list(counter.predict_clip(frames)), number=1, repeat=2))
    return {
        "parameters": functional_model.count_parameters(model),
        "flops": functional_model.count_flops(model, size) * (1 + manifest.view.flip),
        "photo_seconds": seconds / TIMED_IMAGE_COUNT / counter.member_count,
    }


def _load_or_compute(path: Path, compute: Callable[[], object]) -> Any:
    if not path.exists():
        files.write_text(path, json.dumps(compute(), default=np.ndarray.tolist))
    with wrap_read_errors(path, "JSON"):
        return json.loads(path.read_bytes())
