"""The Python function of each command that does not train. Heavy modules are imported when a function is called."""

import copy
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from jaxcount.arguments import (
    PathLike,
    build_argument_error,
    check_booleans,
    check_choice,
    parse_integer,
    parse_optional_path,
    parse_path,
    parse_positive_number,
    parse_scale,
    parse_sources,
)

if TYPE_CHECKING:
    from jaxcount.config.model import ModelConfig
    from jaxcount.evaluation.evaluate import EvaluationResult
    from jaxcount.evaluation.metrics import CountErrors
    from jaxcount.inference.counter import Counter
    from jaxcount.outputs import PredictResult, Regions

type Precision = Literal["fast", "float32"]

PRECISIONS = ("fast", "float32")


class ImageSummary(TypedDict):
    """`count` is None for an unlabeled image; `width` and `height` are None for an unreadable one."""

    name: str
    split: str
    width: int | None
    height: int | None
    count: float | None
    classes: dict[str, int]
    camera: str | None


class LabelProblem(TypedDict):
    name: str
    problem: str


class DuplicateImage(TypedDict):
    name: str
    split: str


@dataclass(frozen=True)
class InspectResult:
    """What was read from a dataset.

    Attributes:
        classes: Number of points of each class.
        cameras: Number of images of each camera.
        unlabelled: Names of the images without labels, which training excludes.
        duplicates: Groups of near-identical images.
        overlaps: Descriptions of what a held-out split shares with the training split.
    """

    format: str
    classes: dict[str, int]
    cameras: dict[str, int]
    images: list[ImageSummary]
    unlabelled: list[str]
    suspicious: list[LabelProblem]
    duplicates: list[list[DuplicateImage]]
    overlaps: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class ExportResult:
    file: Path

    def to_json(self) -> dict[str, Any]:
        return {"file": str(self.file)}


@dataclass(frozen=True)
class ConvertResult:
    """The converted run directory. Without a decoder, only `model.backbone` applies, and `out` is only an `init`."""

    out: Path
    model: "ModelConfig"
    has_decoder: bool

    def to_json(self) -> dict[str, Any]:
        return {"out": str(self.out), **self.model.model_dump(include=None if self.has_decoder else {"backbone"})}


@dataclass(frozen=True)
class SubmitResult:
    submission: Path

    def to_json(self) -> dict[str, Any]:
        return {"submission": str(self.submission)}


@dataclass(frozen=True)
class ScoreResult:
    """The errors on the contest's test sets A and B."""

    pred_a: "CountErrors"
    pred_b: "CountErrors"

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def load(run: PathLike, precision: Precision | None = None, *, allow_code: bool = False) -> "Counter":
    """Loads a run directory.

    Args:
        precision: Defaults to "float32". "fast" uses bfloat16 products and can change a count by up to 1%.
        allow_code: Whether to import a custom backbone or decoder that the run names. Such a run requires it.
    """
    run_directory = parse_path("run", run)
    check_choice("precision", precision, PRECISIONS)
    check_booleans(allow_code=allow_code)
    from jaxcount.inference import loading

    return loading.load_counter(run_directory, precision, allow_code)


def predict(
    run: "PathLike | Counter",
    inputs: PathLike | Iterable[PathLike],
    *,
    scale: float | None = None,
    regions: "PathLike | Regions | None" = None,
    step: int = 1,
    smooth: float | None = None,
    csv: PathLike | None = None,
    npz: PathLike | None = None,
    overlays: PathLike | None = None,
    plot: PathLike | None = None,
    points: PathLike | None = None,
    overwrite: bool = False,
    precision: Precision | None = None,
    allow_code: bool = False,
) -> "PredictResult":
    """Counts the objects in image and video files, and writes the requested output files.

    Args:
        run: A run directory or a loaded `Counter`.
        inputs: Images, videos, directories or glob patterns.
        scale: As in `Counter`.
        regions: Named polygons, or a JSON file of them. Nothing outside them is counted.
        step: Count every `step`th frame of a video.
        smooth: Length in seconds of the window over which a video's counts are averaged.
        csv, npz, plot: Files for the counts, the density maps, and a PNG of a video's counts over time.
        overlays, points: Directories for the heat maps and the LabelMe files.
        overwrite: Whether to replace earlier outputs. Points and other files are never replaced.

    Returns:
        A result for each image or frame. One that cannot be counted has an `error` and no `count`.

    Raises:
        JaxcountError: An argument is invalid, an output cannot be written, or no input can be counted.
    """
    from jaxcount.data.inputs import collect_inputs
    from jaxcount.outputs import Regions
    from jaxcount.outputs.batch import BatchPlan, count_batch

    scale, step = parse_scale(scale), parse_integer("step", step, minimum=1)
    smooth = None if smooth is None else parse_positive_number("smooth", smooth)
    check_booleans(overwrite=overwrite)
    outputs = {"csv": csv, "npz": npz, "plot": plot, "overlays": overlays, "points": points}
    output_paths = {name: parse_optional_path(name, path) for name, path in outputs.items()}
    sources = collect_inputs(os.fspath(source) for source in parse_sources("inputs", inputs))
    if not isinstance(regions, Regions | None):
        regions = Regions.read(parse_path("regions", regions))
    plan = BatchPlan.from_paths(sources, **output_paths, overwrite=overwrite)
    return count_batch(_resolve_counter(run, precision, allow_code), plan, regions, scale, step, smooth)


def evaluate(
    run: "PathLike | Counter",
    data: PathLike | Iterable[PathLike],
    *,
    split: str | None = None,
    scale: float | None = None,
    by: Literal["count", "camera", "clip", "folder"] | None = None,
    match: bool = False,
    scales: Sequence[float] | None = None,
    plot: PathLike | None = None,
    precision: Precision | None = None,
    allow_code: bool = False,
) -> "EvaluationResult":
    """Measures the errors of a run on one or more labeled datasets.

    Args:
        run: A run directory or a loaded `Counter`.
        split: "train", "validation" (or "a") or "test" (or "b"). Defaults to the last of these that a dataset has.
        scale: As in `Counter`.
        by: The grouping of the errors under "by_group".
        match: Whether to add the errors weighted to the count distribution of the run's held-out images.
        scales: Values of `scale` to compare. An empty sequence, or only `plot`, selects values from 0.5 to 2.
        plot: A PNG file for the MAE against the scale.
    """
    sources, scale, plot_path = parse_sources("data", data), parse_scale(scale), parse_optional_path("plot", plot)
    check_booleans(match=match)
    if not isinstance(split, str | None):
        raise build_argument_error("split", "the name of a split", split)
    if not isinstance(scales, Iterable | None):
        raise build_argument_error("scales", "a sequence of positive numbers", scales)
    scale_values = [parse_positive_number("each of scales", value) for value in (() if scales is None else scales)]
    from jaxcount.evaluation.domain_shift import DEFAULT_SCALES
    from jaxcount.evaluation.evaluate import evaluate_run
    from jaxcount.outputs import plots
    from jaxcount.outputs.batch import log_missing_interval
    from jaxcount.outputs.overlay import check_png_path

    if plot_path:
        check_png_path(plot_path)
    if plot_path or scales is not None:
        scale_values = scale_values or list(DEFAULT_SCALES)
    counter = _resolve_counter(run, precision, allow_code)
    result = evaluate_run(counter, sources, split, scale, by, match, scale_values)
    log_missing_interval(counter)
    if plot_path:
        curves = {
            name: [(entry["scale"], entry["mae"]) for entry in errors["scales"]["errors"]]
            for name, errors in result.sets.items()
        }
        plots.write_plot(
            plot_path, [plots.LinePanel("Error against scale", "--scale", "MAE", curves, is_logarithmic=True)]
        )
    return result


def inspect_data(data: PathLike, *, sheet: PathLike | None = None) -> InspectResult:
    """Reads a dataset as training would, and lists suspicious labels, duplicates and leakage between splits.

    Args:
        data: A directory of labeled images, a label file, "ioai" or "synthetic".
        sheet: A PNG file for a contact sheet of some images with their labels.
    """
    parse_path("data", data)
    sheet_path = parse_optional_path("sheet", sheet)
    from jaxcount.data import audit, read_dataset, splitting
    from jaxcount.outputs.contact_sheet import write_contact_sheet

    dataset = read_dataset(data)
    overlaps = [
        f"{split}: {overlap}"
        for split, samples in dataset.splits.items()
        if split != "train"
        for overlap in splitting.find_overlaps(dataset.train, samples)
    ]
    result = InspectResult(**audit.describe_dataset(dataset), overlaps=overlaps)
    if sheet_path:
        write_contact_sheet(sheet_path, dataset)
    return result


def export_run(
    run: PathLike,
    file: PathLike,
    *,
    scale: float | None = None,
    resize: bool = False,
    member: int | None = None,
    overwrite: bool = False,
    allow_code: bool = False,
) -> ExportResult:
    """Writes a run as an ONNX model or as the contest's PyTorch state dictionary.

    Args:
        file: Ends in ".onnx" or ".pth", which selects the format.
        scale: A fixed `scale` for every input; see `Counter`.
        resize: Whether the ONNX model resizes every image of the training aspect ratio to the training size.
        member: Index of the only ensemble member to export.
    """
    run_directory, path, scale = parse_path("run", run), parse_path("file", file), parse_scale(scale)
    member = None if member is None else parse_integer("member", member, minimum=0)
    check_booleans(resize=resize, overwrite=overwrite, allow_code=allow_code)
    from jaxcount.export import formats

    formats.export_run(run_directory, path, scale, member, overwrite, allow_code, resize)
    return ExportResult(path)


def convert_weights(
    source: PathLike, out: PathLike, *, scale: float | None = None, backbone_only: bool = False, overwrite: bool = False
) -> ConvertResult:
    """Converts a .pth or safetensors file to the run directory `out`.

    Args:
        scale: The density scale that the model was trained with. Defaults to 300 for the U-Net, and else 100.
        backbone_only: Whether to ignore a decoder in `source`.
    """
    source_path, output_directory, scale = parse_path("source", source), parse_path("out", out), parse_scale(scale)
    check_booleans(backbone_only=backbone_only, overwrite=overwrite)
    from jaxcount.conversion.checkpoints import convert_checkpoint

    manifest = convert_checkpoint(source_path, output_directory, scale, overwrite, backbone_only)
    return ConvertResult(output_directory, manifest.model, has_decoder=manifest.status != "backbone")


def submit(
    run: "PathLike | Counter",
    data: PathLike,
    out: PathLike = "submission.npz",
    *,
    scale: float | None = None,
    flip_average: bool | None = None,
    precision: Precision | None = None,
    allow_code: bool = False,
) -> SubmitResult:
    """Writes the density maps of the contest's test sets A and B to `out`.

    Args:
        data: The contest's directory, or "ioai" or "synthetic". It needs no labels.
        scale: As in `Counter`.
        flip_average: Whether to average each image with its horizontal flip. Defaults to the run's setting.
    """
    parse_path("data", data)
    path, scale = parse_path("out", out), parse_scale(scale)
    counter = _resolve_counter(run, precision, allow_code)
    from jaxcount.data import read_dataset
    from jaxcount.evaluation import submission

    if flip_average is not None:
        check_booleans(flip_average=flip_average)
        counter, view = copy.copy(counter), counter.manifest.view.model_copy(update={"flip": flip_average})
        counter.manifest = counter.manifest.model_copy(update={"view": view})
    submission.write_submission(counter, read_dataset(data, require_labels=False), path, scale)
    return SubmitResult(path)


def score(file: PathLike, data: PathLike) -> ScoreResult:
    """Scores the submission in `file` as the contest does, on the images of `data` that have labels."""
    path = parse_path("file", file)
    parse_path("data", data)
    from jaxcount.data import read_dataset
    from jaxcount.evaluation import submission

    errors = submission.score_submission(path, read_dataset(data, require_labels=False))
    return ScoreResult(errors["pred_a"], errors["pred_b"])


def _resolve_counter(run: "PathLike | Counter", precision: Precision | None, allow_code: bool) -> "Counter":
    """Loads `run` unless it is a `Counter`, which keeps its own precision if `precision` is None."""
    from jaxcount.inference.counter import Counter

    if not isinstance(run, Counter):
        return load(run, precision, allow_code=allow_code)
    return run if precision is None else Counter(run.manifest, run.weights, precision)
