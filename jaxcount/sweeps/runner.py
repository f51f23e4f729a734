"""Trains and scores a sweep's variants, and writes its report."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
from pydantic import ValidationError

from jaxcount import files
from jaxcount.config.model import format_validation_error
from jaxcount.config.options import convert_setting
from jaxcount.config.presets import normalize_setting_names
from jaxcount.data import Dataset, DataSource, Sample, read_dataset, read_datasets
from jaxcount.errors import JaxcountError
from jaxcount.sweeps import report, scoring, summary
from jaxcount.sweeps.config import SweepConfig
from jaxcount.sweeps.scoring import EvaluationPlan, Fold
from jaxcount.sweeps.summary import SweepSummary, VariantSummary
from jaxcount.sweeps.variants import Variant, build_variant, train_variant_group
from jaxcount.tasks.supervised import DatasetCache
from jaxcount.training.monitoring import enable_progress_logging

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepResult:
    """A finished sweep in the directory `out`.

    Attributes:
        variants: Each variant's errors, confidence intervals, difference from the control, costs and runs.
        control: The name of the variant that the others are compared with.
        scored_on: The names of the evaluation sets. A variant's top-level errors are those of the first.
        leaks: Descriptions of any overlap between the training and evaluation images.
    """

    out: Path
    variants: list[VariantSummary]
    control: str
    scored_on: list[str]
    leaks: list[str]

    @property
    def report(self) -> Path:
        return self.out / report.PAGE_FILENAME

    def to_json(self) -> SweepSummary:
        return {"variants": self.variants, "control": self.control, "scored_on": self.scored_on, "leaks": self.leaks}

    def format_table(self, set_name: str | None = None) -> list[list[str]]:
        """Returns the header and rows that `jaxcount sweep` prints for an evaluation set, by default the first."""
        return report.format_sweep_table(self.to_json(), set_name or self.scored_on[0])


@enable_progress_logging()
def load_and_run_sweep(
    config_source: Path | Mapping[str, Any],
    data: DataSource,
    output_directory: Path,
    split: str | None,
    other_data: Sequence[DataSource],
    allow_code: bool,
) -> SweepResult:
    """Implements `jaxcount.sweep`."""
    config = (
        SweepConfig.from_file(config_source, allow_code)
        if isinstance(config_source, Path)
        else _parse_config(config_source)
    )
    other_sets, preferred_split = {}, split or "validation"
    for other in read_datasets(other_data):
        other_split = preferred_split if other.has_labels(preferred_split) else "train" if other.train else "test"
        other_sets[other.name] = other.get_labeled_split(other_split)
    return SweepResult(
        output_directory, **run_sweep(config, read_dataset(data), output_directory, split, other_sets, allow_code)
    )


def run_sweep(
    config: SweepConfig,
    dataset: Dataset,
    output_directory: Path,
    split: str | None = None,
    other_sets: Mapping[str, Sequence[Sample]] | None = None,
    allow_code: bool = False,
) -> SweepSummary:
    """Trains and scores the variants that `output_directory` does not hold yet, and writes the report."""
    _check_destination(output_directory)
    plan, settings = EvaluationPlan.from_config(config, dataset, split, other_sets or {}), config.variant_settings
    with files.lock_directory(output_directory, "another process is running this sweep"):
        if not (output_directory / report.SUMMARY_FILENAME).exists():
            files.write_text(output_directory / report.SUMMARY_FILENAME, "{}")
        failures: dict[str, str] = {}
        folds = [_run_fold(fold, settings, output_directory, allow_code, failures, plan.leaks) for fold in plan.folds]
        if len(failures) == len(settings):
            name, message = next(iter(failures.items()))
            raise JaxcountError(f"no variant could be trained. {name}: {message}")
        results = {name: failures.get(name) or [fold[name] for fold in folds] for name in settings}
        sweep_summary = summary.summarize_sweep(plan, results, config.control or next(iter(settings)))
        report.write_sweep_report(output_directory, sweep_summary)
    return sweep_summary


def _parse_config(mapping: Mapping[str, Any]) -> SweepConfig:
    """Validates a mapping with the structure of a sweep's file. Its plugins are trusted, since a program gave them."""

    def convert_values(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: convert_values(key, item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert_values(name, item) for item in value]
        return convert_setting(name, value)

    settings = normalize_setting_names({str(name): convert_values(name, value) for name, value in mapping.items()})
    fields = {name: settings.pop(name) for name in SweepConfig.model_fields.keys() & settings.keys() - {"shared"}}
    try:
        config = SweepConfig(shared=settings, **fields)
    except ValidationError as error:
        raise JaxcountError(f"config: {format_validation_error(error)}") from error
    if message := config.find_error():
        raise JaxcountError(f"config: {message}")
    return config


def _check_destination(output_directory: Path) -> None:
    """Refuses a non-empty directory unless its summary is a sweep's, or the placeholder of an unfinished first one."""
    if not output_directory.exists() or (output_directory.is_dir() and not files.list_contents(output_directory)):
        return
    try:
        stored = json.loads((output_directory / report.SUMMARY_FILENAME).read_bytes())
    except (OSError, ValueError):
        stored = None
    if stored == {}:
        names = {path.name for path in files.list_contents(output_directory)}
        is_sweep = names.isdisjoint({report.TABLE_FILENAME, report.PLOT_FILENAME, report.PAGE_FILENAME})
    else:
        is_sweep = isinstance(stored, dict) and stored.keys() >= {"variants", "control", "scored_on", "leaks"}
    if not is_sweep:
        raise JaxcountError(f"{output_directory}: already exists and is not a jaxcount sweep; choose another directory")


def _run_fold(
    fold: Fold,
    settings: Mapping[str, dict[str, Any]],
    output_directory: Path,
    allow_code: bool,
    failures: dict[str, str],
    leaks: list[str],
) -> dict[str, summary.FoldResult]:
    """Returns the result of each variant that succeeds, and adds to `failures` and `leaks`."""

    def try_call[Result](name: str, function: Callable[[], Result]) -> Result | None:
        try:
            return None if name in failures else function()
        except files.WriteError:  # It is not the variant's fault, and would recur for every other.
            raise
        except (JaxcountError, MemoryError, jax.errors.JaxRuntimeError) as error:
            failures[name] = str(error).partition("\n")[0] or type(error).__name__
            log.warning("%s failed: %s", name, failures[name])
            return None

    dataset = fold.dataset
    cache = DatasetCache.from_samples(sample for sample in (*dataset.train, *dataset.validation) if sample.is_labeled)
    scored_digests = [
        sample.digest for evaluation_set in fold.evaluation_sets.values() for sample in evaluation_set.samples
    ]
    variants_by_group: dict[str, list[Variant]] = {}
    for name, variant_settings in settings.items():
        arguments = name, variant_settings, dataset, output_directory, allow_code, cache
        if variant := try_call(name, partial(build_variant, *arguments)):
            variants_by_group.setdefault(variant.group_key, []).append(variant)
            parent_digests = set(variant.task.manifest.training["earlier_digests"].split())
            if leak_count := sum(each in parent_digests for each in scored_digests):
                leaks.append(f"{name} starts from a run that saw {leak_count} of the images that it is scored on.")
                log.warning("%s", leaks[-1])

    results = {}
    for group in variants_by_group.values():
        if pending := [variant for variant in group if not variant.is_trained]:
            log.info("Training %s.", "; ".join(variant.name for variant in pending))
        if len(pending) > 1:
            try:
                train_variant_group(pending)
            except files.WriteError:
                raise
            except (JaxcountError, jax.errors.JaxRuntimeError):
                log.warning("One of these variants failed, so each is trained separately.")
        for variant in group:
            config = variant.task.config
            if not variant.is_trained:
                try_call(variant.name, partial(train_variant_group, [variant]))
            if scores := try_call(variant.name, partial(scoring.score_run, variant.run, fold, config.plugin_names)):
                results[variant.name] = summary.FoldResult(str(variant.run), *scores, config.seeds)
    return results
