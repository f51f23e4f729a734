"""The settings that define a network. It imports no JAX, so that `--help` can list them."""

from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from jaxcount.config.plugins import is_plugin_name

BackboneName = Literal["contest", "tiny", "mobilenetv4", "resnet18", "resnet50", "dinov2-small"]
DecoderName = Literal["baseline", "dilated", "csrnet", "upsample", "unet", "pyramid", "patch"]

Weights = dict[str, Any]
"""Arrays by dotted path, such as `backbone.conv1.kernel`. An ensemble's arrays have a leading ensemble axis."""

PATCH_SIZE = 64
"""The side, in input pixels, of the `patch` decoder's patches and of the blocks that a threshold drops."""


def build_name_validator(choices: Any) -> AfterValidator:
    """Returns a validator that accepts a value of the `Literal` type `choices`, or a plugin's `module:Name`."""

    def validate_name(name: str) -> str:
        if name in get_args(choices) or is_plugin_name(name):
            return name
        raise ValueError(f"should be one of {', '.join(get_args(choices))}, or your own as module:Name")

    return AfterValidator(validate_name)


def _require_odd(number: int) -> int:
    if number % 2 == 0:
        raise ValueError("should be odd, so that one frame is the center")
    return number


class Settings(BaseModel):
    """A frozen, hashable model that rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class Architecture(Settings):
    """The network settings that the user sets."""

    backbone: Annotated[str, build_name_validator(BackboneName)] = "mobilenetv4"
    """The feature extractor: mobilenetv4, resnet18, resnet50, dinov2-small, contest, tiny, or module:Name."""
    decoder: Annotated[str, build_name_validator(DecoderName)] = "pyramid"
    """The module that maps features to a density map: pyramid, baseline, dilated, csrnet, upsample, unet, patch, or
    module:Name."""
    output: Literal["softplus", "relu", "zero-inflated"] = "softplus"
    """The activation that keeps the density non-negative. Only relu can collapse to zero."""
    density_scale: PositiveFloat = 4.0
    """The network's raw output is the density times this."""

    memory: NonNegativeInt = 0
    """The number of vectors in MPCount's memory bank. 0 disables it."""
    error_mask: bool = False
    """MPCount's content error mask and channel dropout. They act in training, with two views."""
    embedding: PositiveInt = 256
    """The channels that the memory bank and the error mask act on."""
    patch_gate: bool = False
    """MPCount's classifier of 16x16 patches, which zeroes the density of those classified as empty."""

    temporal: Literal["center", "mean", "conv", "conv3d"] = "center"
    """How a window of video frames is fused: its center alone, the mean, or a learned convolution over time, or over
    space and time."""
    window: Annotated[int, Field(ge=1, le=9), AfterValidator(_require_odd)] = 3
    """The number of frames in that window."""

    @property
    def frames(self) -> int:
        """The number of frames in one input."""
        return 1 if self.temporal == "center" else self.window

    @property
    def plugin_names(self) -> list[str]:
        """The plugins that building the network imports."""
        return list(filter(is_plugin_name, (self.backbone, self.decoder)))


class ModelConfig(Architecture):
    channels: PositiveInt = 1
    """The number of density maps: one per class."""
    flow_head: bool = False
    """A second decoder, which predicts the objects' velocities. Only training uses it."""

    @property
    def outputs(self) -> int:
        return self.channels * (2 if self.output == "zero-inflated" else 1)


class Extents(NamedTuple):
    """A network's constraints on padding and tiling, in pixels."""

    multiple: int
    """The sides of an input must be multiples of it."""
    receptive_margin: float
    """The receptive field's margin around a cell. Infinite if unknown."""
    largest_side: int
    """A longer side is split into tiles."""
    tile_side: int


def format_validation_error(error: ValidationError) -> str:
    """Returns the first validation error as one line."""
    detail = error.errors()[0]
    name = ".".join(map(str, detail["loc"]))
    if detail["type"] == "extra_forbidden":
        return f"there is no setting named {name}"
    if detail["type"] == "missing":
        return f"{name} is missing"
    message = detail["msg"].removeprefix("Value error, ")
    return f"{name}: {message[0].lower()}{message[1:]}, not {detail['input']!r}" if name else message
