"""A sweep's configuration file: shared settings, a grid, named variants and the hold-out method."""

import itertools
import math
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from jaxcount.config import plugins
from jaxcount.config.model import Settings, format_validation_error
from jaxcount.config.presets import merge_config_layers, normalize_setting_names, read_config_file
from jaxcount.config.training import TrainConfig
from jaxcount.data.splitting import GroupBy
from jaxcount.errors import JaxcountError

MAX_VARIANTS = 1000
DEFAULT_SEED_COUNT = 3


class SweepConfig(Settings):
    """The variants of a sweep, and how they are evaluated.

    Attributes:
        shared: Settings of every variant. In a file, these are the remaining top-level keys.
        grid: The values to try for each setting.
        variants: Each named variant's settings.
        control: The variant that the others are compared with. Default: the first.
        folds: The number of cross-validation folds.
        split_by: The grouping that a hold-out or fold keeps together.
    """

    shared: dict[str, Any] = Field(default_factory=dict)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)
    control: str | None = None
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    split_by: GroupBy | None = None

    @classmethod
    def from_file(cls, path: Path, allow_code: bool = False) -> "SweepConfig":
        """Reads and validates a TOML file. Without `allow_code`, a file that names a plugin is rejected."""
        settings = read_config_file(path)
        fields = {name: settings.pop(name) for name in cls.model_fields.keys() & settings.keys() - {"shared"}}
        try:
            config = cls(shared=settings, **fields)
        except ValidationError as error:
            raise JaxcountError(f"{path}: {format_validation_error(error)}") from error
        if message := config.find_error():
            raise JaxcountError(f"{path}: {message}")
        if allow_code:
            plugins.append_import_path(path.parent)
        else:
            tables = config.shared, *config.variants.values(), *config.variant_settings.values()
            plugins.reject_plugins(path, [name for table in tables for name in plugins.list_plugin_names(table)])
        return config

    @property
    def variant_settings(self) -> dict[str, dict[str, Any]]:
        """The merged settings of every named variant at every grid point, by variant name."""
        grid, variants = normalize_setting_names(self.grid), {}
        for (title, overrides), *values in itertools.product(self.variants.items() or [("", {})], *grid.values()):
            grid_point = dict(zip(grid, values, strict=True))
            labels = [f"{name}={str(v).lower() if isinstance(v, bool) else v}" for name, v in grid_point.items()]
            # The name is hashed into the name of the variant's run directory, so its format must not change.
            name = ", ".join(filter(None, (title, *labels))) or "the only variant"
            variants[name] = merge_config_layers(
                {"seeds": DEFAULT_SEED_COUNT}, self.shared, normalize_setting_names(overrides), grid_point
            )
        return variants

    def find_error(self) -> str | None:
        if (variant_count := math.prod(map(len, self.grid.values())) * max(1, len(self.variants))) > MAX_VARIANTS:
            return f"defines {variant_count} variants, more than the limit of {MAX_VARIANTS}"
        variants = self.variant_settings
        if unknown := set().union(*variants.values()) - {"preset", *TrainConfig.model_fields}:
            return f"there is no setting named {min(unknown)}"
        if len(variants) < variant_count:
            return "its grid gives a value twice"
        if self.control and self.control not in variants:
            return f"the control, {self.control!r}, is none of its variants: {'; '.join(list(variants)[:8])}"
        return None
