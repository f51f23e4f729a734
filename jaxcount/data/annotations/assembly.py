"""Builds a dataset from the image files and label files of a directory."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from jaxcount.data.annotations import unparsed
from jaxcount.data.annotations.base import ImageLabels, LabelFile
from jaxcount.data.annotations.dot_images import read_dot_images
from jaxcount.data.annotations.labelme import ACCEPTED_FLAG
from jaxcount.data.annotations.matching import ImageIndex
from jaxcount.data.annotations.merging import SampleBuilder
from jaxcount.data.annotations.registry import LABEL_FORMATS, LabelFormat, UnrecognizedFileError, read_label_file
from jaxcount.data.annotations.yolo import read_listed_splits
from jaxcount.data.images import ImageSource
from jaxcount.data.sample import Dataset, parse_file_split, parse_path_split
from jaxcount.errors import JaxcountError

log = logging.getLogger(__name__)

DOT_IMAGE_FORMAT = LabelFormat("dot images", (), lambda _: None)
ACCEPT_HINT = f"In LabelMe, correct the points or check the flag {ACCEPTED_FLAG!r}, and save"
EMPTY_HINT = "To declare an image empty, give it a row with blank x and y in a CSV file with the header image,x,y"

type Matches = list[tuple[ImageLabels, Path | None]]


class NoLabelsError(JaxcountError):
    pass


def assemble_dataset(
    source: Path, root: Path, image_paths: Sequence[Path], label_paths: Sequence[Path], require_labels: bool = True
) -> Dataset:
    """Reads the label files, matches their entries to images, and assigns each image to a split.

    Args:
        source: The path that the user passed.
        root: The directory that contains `source` and `image_paths`.
        require_labels: If False, unlabeled images cause no error and no warning.
    """
    parsed, unrecognized = _read_label_files(label_paths)
    if dot_entries := read_dot_images(image_paths):
        dot_paths = {labels.file for labels in dot_entries}
        image_paths = [path for path in image_paths if path not in dot_paths]
        if source.is_dir():
            parsed[DOT_IMAGE_FORMAT] = dot_entries
    unparsed.reject_unparsed_labels(unrecognized, image_paths)
    index = ImageIndex(root, image_paths)
    format_matches = _remove_unrelated_formats(
        {each: [(labels, _find_image(index, labels)) for labels in entries] for each, entries in parsed.items()}
    )
    matches = [match for each in format_matches.values() for match in each]
    if require_labels and not any(labels.is_labeled for labels, _ in matches):
        parse_error = unparsed.select_parse_error(unrecognized, image_paths)
        raise _build_no_labels_error(source, [labels for labels, _ in matches], parse_error)

    groups = _group_by_image(matches, expects_images=bool(image_paths) and source == root)
    file_splits = _get_file_splits([labels for group in groups.values() for labels in group])
    selected = {image: _select_labels(group) for image, group in groups.items()}
    used = [labels for group in selected.values() for labels in group]
    used_files = {labels.file for labels in used}
    formats = [each for each in format_matches if any(labels.file in used_files for labels in parsed[each])]
    dataset = Dataset(
        str(source),
        is_sequential=any(each.is_frame for each in used) and all(each.is_frame for each in used if each.has_objects),
        format=", ".join(dict.fromkeys(each.name for each in formats)),
    )
    if used and all(image.source is None for image in groups):
        log.warning("%s: found none of the images that it labels, such as %r.", source, used[0].image_name)
    else:
        matched_paths = {image.source for image in groups}
        groups |= {ImageSource.from_any(path): [] for path in image_paths if path not in matched_paths}

    builder = SampleBuilder(used, {labels.file for each in formats if each.is_mergeable for labels in parsed[each]})
    listed_splits = read_listed_splits(root, unrecognized, index)
    for image, group in groups.items():
        split = _select_split(image, group, root, listed_splits, file_splits)
        if entries := selected.get(image):
            getattr(dataset, split).append(builder.build_sample(image, entries))
        else:
            dataset.unlabeled_splits[image] = split
    dataset.unlabeled.extend(sorted(dataset.unlabeled_splits, key=lambda image: Path(image.name)))
    if require_labels:
        unparsed.reject_misnamed_files(unrecognized, used_files, dataset.unlabeled)
        _warn_about_unlabeled(dataset, groups)
    return dataset


def _read_label_files(
    paths: Iterable[Path],
) -> tuple[dict[LabelFormat, list[ImageLabels]], dict[Path, UnrecognizedFileError]]:
    parsed: dict[LabelFormat, list[ImageLabels]] = defaultdict(list)
    unrecognized: dict[Path, UnrecognizedFileError] = {}
    cache: dict[object, object] = {}
    for path in paths:
        try:
            label_format, entries = read_label_file(LabelFile(path, cache))
            parsed[label_format] += entries
        except UnrecognizedFileError as error:
            unrecognized[path] = error
    return parsed, unrecognized


def _find_image(index: ImageIndex, labels: ImageLabels) -> Path | None:
    try:
        return index.find_image(labels)
    except JaxcountError:
        if labels.is_labeled:
            raise
        return None  # An ambiguous name loses nothing if its entry has no labels.


def _remove_unrelated_formats(format_matches: dict[LabelFormat, Matches]) -> dict[LabelFormat, Matches]:
    """Removes a generic format if its only files match no image, like `embeddings.npy` or an empty `notes.txt`."""
    related = {
        each: matches
        for each, matches in format_matches.items()
        if not each.is_generic or any(path and not labels.allows_missing_image for labels, path in matches)
    }
    return related or {
        each: matches
        for each, matches in format_matches.items()
        if any(path or not labels.allows_missing_image for labels, path in matches)
    }


def _group_by_image(matches: Matches, expects_images: bool) -> dict[ImageSource, list[ImageLabels]]:
    """Returns the entries of each image. If no image exists, the entries are kept so that they can be inspected."""
    by_path: dict[Path, list[ImageLabels]] = defaultdict(list)
    embedded, unmatched = {}, []
    for labels, path in matches:
        if path:
            by_path[path].append(labels)
        elif labels.embedded_image:
            embedded[ImageSource(str(labels.file), labels.embedded_image)] = [labels]
        else:
            unmatched.append(labels)
    has_images = bool(by_path or embedded)
    if not has_images and not expects_images:
        return {ImageSource(labels.image_name, None, labels.size): [labels] for labels in unmatched}
    if missing := [each for each in unmatched if each.is_labeled and not (each.allows_missing_image and has_images)]:
        others = f", nor do {len(missing) - 1} more" if len(missing) > 1 else ""
        raise JaxcountError(f"{missing[0].location}: {missing[0].image_name!r} matches no image{others}")
    return {ImageSource.from_any(path): by_path[path] for path in sorted(by_path)} | embedded


def _select_labels(entries: Sequence[ImageLabels]) -> list[ImageLabels]:
    """Returns the entries that label an image. Points take precedence over a density map."""
    labeled = [labels for labels in entries if labels.is_labeled]
    return [labels for labels in labeled if labels.density is None] or labeled


def _get_file_splits(entries: Sequence[ImageLabels]) -> dict[Path, str | None]:
    """Returns the splits that file names such as `val.json` give, unless all files give the same one."""
    files = {labels.file for labels in entries if not labels.is_prediction and not _is_named_after_image(labels)}
    file_splits = {file: parse_file_split(file) for file in files}
    files_with_objects = {labels.file for labels in entries if labels.has_objects}
    distinct_splits = {split for file, split in file_splits.items() if split or file in files_with_objects}
    return file_splits if len(distinct_splits) > 1 else {}


def _is_named_after_image(labels: ImageLabels) -> bool:
    """The name of such a file, as in `test_tube.json`, does not denote a split."""
    return labels.file.stem.casefold() in (Path(name).stem.casefold() for name in labels.image_names)


def _select_split(
    image: ImageSource,
    entries: Sequence[ImageLabels],
    root: Path,
    listed_splits: Mapping[Path, str],
    file_splits: Mapping[Path, str | None],
) -> str:
    """Uses entries without objects too: an image that `val.json` lists stays there when it is declared empty."""
    path, entries = Path(image.name), sorted(entries, key=lambda labels: not labels.has_objects)
    candidates = (
        *(labels.split for labels in entries),
        listed_splits.get(path),
        parse_path_split(path, root),
        *(parse_path_split(labels.file, root) for labels in entries),
        *(file_splits.get(labels.file) for labels in entries),
    )
    return next(filter(None, candidates), "train")


def _build_no_labels_error(
    source: Path, entries: Sequence[ImageLabels], parse_error: JaxcountError | None
) -> JaxcountError:
    if predictions := [labels.file for labels in entries if labels.is_prediction]:
        return NoLabelsError(
            f"{source}: has no labels, only {len(predictions)} unreviewed files of predicted points, "
            f"such as {predictions[0]}. {ACCEPT_HINT}"
        )
    if entries:
        return NoLabelsError(f"{entries[0].file}: none of the listed images is annotated. {EMPTY_HINT}")
    if parse_error and source.is_file():
        return parse_error
    names = ", ".join(dict.fromkeys(each.name for each in (*LABEL_FORMATS, DOT_IMAGE_FORMAT)))
    message = f"{source}: found no labels in any of these formats: {names}"
    return NoLabelsError(f"{parse_error}. {message}" if parse_error else message)


def _warn_about_unlabeled(dataset: Dataset, groups: Mapping[ImageSource, Sequence[ImageLabels]]) -> None:
    names: dict[bool, list[str]] = defaultdict(list)
    for image in dataset.unlabeled:
        names[any(labels.is_prediction for labels in groups[image])].append(image.name)
    for is_prediction, image_names in names.items():
        log.warning(
            "%s has %s for %d images, such as %r, so they are excluded. %s.",
            *(dataset.name, "only predicted points" if is_prediction else "no labels", len(image_names)),
            *(image_names[0], ACCEPT_HINT if is_prediction else EMPTY_HINT),
        )
