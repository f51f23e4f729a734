"""The Python function of each command that trains. Heavy modules are imported when a function is called."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxcount.arguments import PathLike, build_argument_error, check_booleans, parse_path, parse_sources

if TYPE_CHECKING:
    from jaxcount.data import DataSource
    from jaxcount.inference.counter import Counter
    from jaxcount.sweeps.runner import SweepResult
    from jaxcount.tasks.adaptation.runner import AdaptResult
    from jaxcount.tasks.pretraining import PretrainResult
    from jaxcount.training.monitoring import Callback


def fit(
    data: "DataSource | Sequence[DataSource] | None" = None,
    out: PathLike | None = None,
    *,
    preset: str | None = None,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    allow_code: bool = False,
    tensorboard: bool = False,
    callbacks: "Sequence[Callback]" = (),
    **settings: Any,
) -> "Counter":
    """Trains a counter, saves its run in `out`, and returns it.

    Args:
        data: A path, a sequence of (image, points or density) pairs, a `datasets.Dataset`, or a list of those.
            Defaults to a synthetic demo.
        out: The run directory. Defaults to a new one in `runs/`.
        config: A TOML file of settings, which override the preset.
        resume: Whether to continue the run in `out`, which must have the same data, settings and optimizer.
        overwrite: Whether to replace a run in `out` that is not resumed.
        allow_code: Whether to import the plugins that `config` or the `init` run names.
        tensorboard: Whether to write TensorBoard events to `out/tensorboard`.
        callbacks: Functions that receive a `StepRecord` about every two seconds and at each evaluation.
        settings: The options of `jaxcount train`, such as `seeds=3`, which override `config`. `backbone`, `decoder`
            and `loss` also take a class or function, and `optimizer` an Optax optimizer.
    """
    from jaxcount.config.options import RunOptions

    flags = {"resume": resume, "overwrite": overwrite, "allow_code": allow_code, "tensorboard": tensorboard}
    options = RunOptions.from_arguments(data, out, settings, flags, preset=preset, config=config, callbacks=callbacks)
    from jaxcount.tasks.supervised import broadcast_counter, train_counter

    return broadcast_counter(train_counter(options).run)


def pretrain(
    data: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    preset: str | None = None,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    allow_code: bool = False,
    tensorboard: bool = False,
    callbacks: "Sequence[Callback]" = (),
    **settings: Any,
) -> "PretrainResult":
    """Trains a backbone on the unlabeled images in `data`, for `fit(init=result.run)`. See `fit` for the rest."""
    from jaxcount.config.options import RunOptions
    from jaxcount.config.training import PretrainingConfig

    paths = parse_sources("data", data)
    flags = {"resume": resume, "overwrite": overwrite, "allow_code": allow_code, "tensorboard": tensorboard}
    options = RunOptions.from_arguments(
        paths, out, settings, flags, PretrainingConfig, preset=preset, config=config, callbacks=callbacks
    )
    from jaxcount.tasks.pretraining import pretrain_backbone

    return pretrain_backbone(options)


def adapt(
    run: PathLike,
    data: "DataSource | Sequence[DataSource]",
    out: PathLike,
    *,
    control: PathLike | Sequence[PathLike],
    new_class: str | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    allow_code: bool = False,
    callbacks: "Sequence[Callback]" = (),
    **settings: Any,
) -> "AdaptResult":
    """Adapts `run` to a few labeled images, and saves the result in `out`. `run` is unchanged.

    Args:
        data: The new images with their labels, in any form that `fit` takes.
        control: Directories of images whose counts must not change. They need no labels.
        new_class: Counts the objects in `data` as this additional class.
        callbacks: Receive the records of the final fit, and not those of the cross-validation.
        settings: The options of `jaxcount adapt`, such as `rank=8`.

    Raises:
        JaxcountError: If cross-validation shows no significant gain. `out` is then unchanged.
    """
    from jaxcount.config.options import RunOptions
    from jaxcount.config.training import AdaptationConfig

    source_run, control_paths = parse_path("run", run), [os.fspath(path) for path in parse_sources("control", control)]
    if data is None:
        raise build_argument_error("data", "a path or samples", data)
    if not isinstance(new_class, str | None):
        raise build_argument_error("new_class", "a string", new_class)
    flags = {"overwrite": overwrite, "allow_code": allow_code}
    options = RunOptions.from_arguments(
        data, parse_path("out", out), settings, flags, AdaptationConfig, config=config, callbacks=callbacks
    )
    from jaxcount.tasks.adaptation.runner import adapt_run

    return adapt_run(source_run, options, control_paths, new_class)


def sweep(
    config: PathLike | Mapping[str, Any],
    data: "DataSource" = "synthetic",
    out: PathLike | None = None,
    *,
    split: str | None = None,
    also: "Sequence[DataSource]" = (),
    allow_code: bool = False,
) -> "SweepResult":
    """Trains and compares variants over several seeds. Results that `out` already holds are reused.

    Args:
        config: A TOML file of settings with `grid` or `variants` tables, or a mapping of the same structure. In a
            mapping, `backbone`, `decoder` and `loss` also take a class or function.
        out: Defaults to `sweeps/NAME` for the file NAME.toml. A mapping requires it.
        split: The split to score on. Defaults to the validation split, or else a part of the training split.
        also: Further datasets to score on.
        allow_code: Whether to import the plugins that the file or an `init` run names.
    """
    check_booleans(allow_code=allow_code)
    if not isinstance(split, str | None):
        raise build_argument_error("split", "a split's name", split)
    if not isinstance(config, Mapping):
        config = parse_path("config", config)
        out = Path("sweeps", config.stem) if out is None else out
    output_directory = parse_path("out", out)
    from jaxcount.sweeps.runner import load_and_run_sweep

    return load_and_run_sweep(config, data, output_directory, split, also, allow_code)
