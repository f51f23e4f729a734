"""Resolves the `classes` setting against the labels."""

import logging
from collections.abc import Sequence

from jaxcount.config import UNNAMED
from jaxcount.config.training import TrainConfig
from jaxcount.data import Dataset, Sample
from jaxcount.data.classes import find_unclassified_sample, format_class_names, get_class_key, list_class_names
from jaxcount.errors import JaxcountError

log = logging.getLogger(__name__)

MAX_CLASSES = 32
"""Bounds the memory use: each class has a map for every training image and in every prediction."""
MERGE_HINT = "--classes merged counts all objects as one class"


def resolve_classes(
    config: TrainConfig, datasets: Sequence[Dataset], training: Sequence[Sample], validation: Sequence[Sample]
) -> tuple[str, ...]:
    """Returns the class name of each of the network's output channels."""
    classes, unnamed = list_class_names(training), find_unclassified_sample([*training, *validation])
    if config.classes == "merged" or (config.classes == "auto" and len(classes) < 2 and (unnamed or not classes)):
        return UNNAMED
    if unnamed:
        raise JaxcountError(
            f"{unnamed.image.name}: has objects of no class, so the classes cannot be separated. "
            f"Give each object a class; or {MERGE_HINT}"
        )
    if config.classes != "auto":
        spellings = {get_class_key(name): name for name in classes}
        if missing := [name for name in config.classes if get_class_key(name) not in spellings]:
            raise JaxcountError(
                f"no training image has the class {missing[0]!r}; they have {format_class_names(classes)}"
            )
        classes = tuple(dict.fromkeys(spellings[get_class_key(name)] for name in config.classes))
    elif unseen := list_class_names(validation, excluded=classes):
        log.warning("Only validation images have %s, which the run therefore cannot learn.", format_class_names(unseen))
    if len(classes) > MAX_CLASSES:
        raise JaxcountError(
            f"the labels name {len(classes)} classes ({format_class_names(classes)}), "
            f"more than the limit of {MAX_CLASSES}. "
            f"Choose some with --classes NAME,NAME; or {MERGE_HINT}"
        )
    for dataset in datasets if len(datasets) > 1 else ():
        present = set(map(get_class_key, list_class_names([*dataset.train, *dataset.validation])))
        if absent := [name for name in classes if get_class_key(name) not in present]:
            log.warning(
                "%s labels no %s, so its images are negative examples.", dataset.name, format_class_names(absent)
            )
    return classes
