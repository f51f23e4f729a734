"""Loads a run's initial weights, and resolves the settings that depend on them and on the data."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxcount.config.model import Architecture, ModelConfig, Weights
from jaxcount.config.options import RunOptions
from jaxcount.config.plugins import reject_plugins
from jaxcount.config.presets import CONTEST_PRESETS
from jaxcount.config.training import TrainConfig
from jaxcount.conversion import pretrained
from jaxcount.conversion.checkpoints import PretrainedModel, import_checkpoint, read_pretrained_model
from jaxcount.data import Sample
from jaxcount.data.classes import get_class_key
from jaxcount.data.layouts import find_base_weights
from jaxcount.errors import JaxcountError
from jaxcount.input_pipeline import geometry as training_geometry
from jaxcount.input_pipeline.geometry import TrainGeometry
from jaxcount.input_pipeline.pasting import resolve_paste_fraction
from jaxcount.models.functional_model import get_functional_model
from jaxcount.runs.manifest import PreprocessingConfig, RunManifest
from jaxcount.runs.provenance import CONTENT_DIGEST

log = logging.getLogger(__name__)

BACKBONE_RATE_FRACTIONS = {"dinov2-small": 0.02, "resnet18": 0.1, "resnet50": 0.1}
DEFAULT_BACKBONE_RATE_FRACTION = 0.2


class InitialWeights(NamedTuple):
    """Where the weights come from, as messages and `run.json` name it, and the weights, or None for random ones."""

    origin: str = "random"
    source: PretrainedModel | None = None

    @property
    def is_pretrained(self) -> bool:
        """False also for a backbone that `pretrain` trained from random weights, which is too weak to freeze."""
        if self.source is None:
            return False
        return (self.source.manifest.status, self.source.manifest.training.get("init")) != ("backbone", "random")


class ResolvedConfig[Config: TrainConfig](NamedTuple):
    config: Config
    """No setting is "auto"."""
    geometry: TrainGeometry
    stored_settings: dict[str, Any]
    """The `recipe` of `run.json`. It keeps "auto" where the manifest has the value under another key."""

    def build_manifest(
        self,
        data_names: Sequence[str],
        training: Sequence[Sample],
        validation: Sequence[Sample],
        content_digest: str,
        parent: RunManifest | None = None,
        selective: bool = False,
    ) -> RunManifest:
        """Returns the manifest before training. `parent` is that of the run that initializes this one."""
        config, model, sizes = self.config, self.config.model, {sample.image.size for sample in training}
        image_size = sizes.pop() if len(sizes) == 1 else None
        has_names = len(config.class_names) == model.channels
        return RunManifest(
            status="training",
            model=model,
            view=PreprocessingConfig(scale=self.geometry.resolution, photo_size=image_size, flip=config.flip_average),
            classes=config.class_names if has_names else tuple(map(str, range(model.channels))),
            selective=selective,
            training={
                "recipe": self.stored_settings,
                "geometry": self.geometry._asdict(),
                "init": config.init,
                "data": list(data_names),
                "training_images": len(training),
                "validation_images": len(validation),
                "digests": " ".join(sample.digest for sample in (*training, *validation)),
                "earlier_digests": " ".join(sorted(parent.seen_digests)) if parent else "",
                CONTENT_DIGEST: content_digest,
            },
        )


def load_pretrained(options: RunOptions) -> tuple[Any, InitialWeights]:
    """Returns the unresolved config, whose architecture defaults to that of the initial weights, and the weights."""
    config = options.load_config()
    initial = _find_initial_weights(config, options.data_paths)
    if initial.source is None or options.preset in CONTEST_PRESETS:
        return config, initial
    manifest = initial.source.manifest
    implied = (
        {"backbone": manifest.model.backbone} if manifest.status == "backbone" else _infer_settings(manifest.model)
    )
    implied = {name: value for name, value in implied.items() if name not in options.config_class.UNUSED}
    requested_plugins, config = config.plugin_names, options.load_config((initial.origin, implied))
    if not options.allow_code:
        reject_plugins(initial.origin, [name for name in config.plugin_names if name not in requested_plugins])
    return config, initial


def resolve_config[Config: TrainConfig](
    config: Config,
    samples: Sequence[Sample],
    initial: InitialWeights,
    *,
    crop_multiple: int = 1,
    resolution: float | None = None,
    preprocessing: PreprocessingConfig | None = None,
) -> ResolvedConfig[Config]:
    """Replaces every "auto" setting, from the training `samples` and the `initial` weights.

    Args:
        crop_multiple: Multiplies the size by which the network needs a crop's sides to be divisible.
        resolution: Replaces "auto", instead of the estimate from the objects' spacing.
        preprocessing: That of a run which must keep resizing images as it did.
    """
    config = resolve_finetuning_settings(config, initial.is_pretrained)
    has_default = resolution and config.resolution == "auto"
    sizing_config = config.model_copy(update={"resolution": resolution}) if has_default else config
    multiple = crop_multiple * get_functional_model(config.model).extents.multiple
    geometry = training_geometry.resolve_geometry(sizing_config, samples, multiple, preprocessing)
    config = config.model_copy(update={"paste": resolve_paste_fraction(config.paste, samples, geometry)})
    resolved = _replace_auto(
        config,
        classes=config.class_names,
        resolution=geometry.resolution,
        crop=max(geometry.crop),
        kernel_width=geometry.kernel_width,
    )
    return ResolvedConfig(
        resolved.model_copy(update={"init": initial.origin}), geometry, config.model_dump(mode="json")
    )


def resolve_finetuning_settings[Config: TrainConfig](config: Config, is_pretrained: bool) -> Config:
    """Replaces the "auto" settings that depend only on whether the initial weights are pretrained."""
    # base.pth is a shallow network trained on little data, so none of its layers is frozen.
    is_general_purpose = is_pretrained and config.backbone in pretrained.REPOSITORIES
    rate_fraction = BACKBONE_RATE_FRACTIONS.get(config.backbone, DEFAULT_BACKBONE_RATE_FRACTION)
    return _replace_auto(
        config,
        freeze="early" if is_general_purpose else "nothing",
        backbone_norm="stored" if is_pretrained or config.freeze == "backbone" else "batch",
        backbone_rate_share=rate_fraction if is_pretrained else 1.0,
    )


def init_ensemble_weights(config: TrainConfig, origin: str, source: PretrainedModel | None) -> Weights:
    """Returns the ensemble's weights. Member k copies member k of `source`, cyclically, where they are compatible."""
    model, seeds = get_functional_model(config.model), range(config.seed, config.seed + config.seeds)
    if source is None:
        return model.init_variables(seeds, {})
    old, new, has_decoder = source.manifest.model, config.model, source.manifest.status != "backbone"
    if old.backbone != new.backbone:
        raise JaxcountError(f"{origin}: holds a {old.backbone} backbone, but the settings specify {new.backbone}")
    copy_decoder = has_decoder and _get_decoder_signature(old) == _get_decoder_signature(new)
    if has_decoder and not copy_decoder:
        log.info("Only the backbone of %s is used: its decoder, output or density scale differs.", origin)
    has_same_fusion = (old.temporal, old.window) == (new.temporal, new.window)  # Otherwise its shapes differ.
    copied = {
        name: members[np.arange(config.seeds) % len(members)]
        for name, members in source.weights.items()
        if name in model.shapes
        and (copy_decoder or name.startswith("backbone."))
        and (has_same_fusion or not name.startswith("fusion."))
    }
    match_classes = copy_decoder and not old.channels == new.channels == 1
    per_class = {name: copied.pop(name) for name in list_class_weights(new) if name in copied} if match_classes else {}
    weights = model.init_variables(seeds, copied)
    old_indices = {get_class_key(name): index for index, name in enumerate(source.manifest.classes)}
    for index, class_name in enumerate(config.classes if per_class else ()):
        if (old_index := old_indices.get(get_class_key(class_name))) is None:
            log.info("%s has no class %r, so its output layer is initialized randomly.", origin, class_name)
            continue
        for name, array in per_class.items():
            weights[name][..., index :: new.channels] = array[..., old_index :: old.channels]
    return weights


def list_class_weights(model: ModelConfig) -> list[str]:
    """Returns the names of the weights that have a column for each class (two, if zero-inflated)."""
    wider_shapes = get_functional_model(model.model_copy(update={"channels": model.channels + 1})).shapes
    return [name for name, shape in get_functional_model(model).shapes.items() if wider_shapes[name] != shape]


def _find_initial_weights(config: TrainConfig, data_paths: Sequence[str]) -> InitialWeights:
    if config.init == "random":
        return InitialWeights()
    if config.init != "auto":
        if (source := read_pretrained_model(Path(config.init))).manifest.status == "failed":
            raise JaxcountError(f"{config.init}: is a failed run, whose model counts zero everywhere")
        return InitialWeights(config.init, source)
    if config.backbone in pretrained.REPOSITORIES:
        return InitialWeights(
            pretrained.REPOSITORIES[config.backbone],
            read_pretrained_model(pretrained.fetch_backbone_weights(config.backbone)),
        )
    if config.backbone == "contest":
        if path := next(filter(None, map(find_base_weights, data_paths)), None):
            return InitialWeights(str(path), import_checkpoint(path, backbone_only=True))
        log.warning("There is no base.pth beside the data, so the backbone starts from random weights.")
    return InitialWeights()


def _replace_auto[Config: TrainConfig](config: Config, **values: Any) -> Config:
    return config.model_copy(update={name: value for name, value in values.items() if getattr(config, name) == "auto"})


def _get_decoder_signature(model: ModelConfig) -> tuple[object, ...]:
    """Returns the settings that must be equal for a decoder's weights to transfer."""
    head = (model.memory, model.embedding) if model.memory or model.error_mask else None
    return model.decoder, model.output, model.density_scale, head


def _infer_settings(model: ModelConfig) -> dict[str, Any]:
    """Omits the components that `model` lacks, so that a preset can add them."""
    settings = model.model_dump(include=set(Architecture.model_fields))
    return {name: value for name, value in (settings | {"two_views": model.error_mask}).items() if value}
