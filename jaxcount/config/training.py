"""The settings of each training method. Each field is also a command-line option, a TOML key and a Python keyword."""

from typing import Annotated, Any, ClassVar, Literal, Self, override

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from jaxcount.config import UNNAMED
from jaxcount.config.model import Architecture, ModelConfig, build_name_validator

Fraction = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]

MAX_ZOOM = 4
LENGTH_SETTINGS = ("steps", "epochs", "minutes")
LOSSES = ("l1", "mse", "pixel_mse", "poisson", "count", "blocks", "zip", "bayes")
OPTIMIZER_HYPERPARAMS = ("learning_rate", "weight_decay", "backbone_rate_share")
INFERENCE_SETTINGS = ("flip_average", "count_factor", "threshold")
"""The settings that have no effect on the trained weights."""
_VIDEO_AND_VIEW_SETTINGS = {"two_views", "consistency_weight", "frame_stride", "reverse", "flow_weight"}
_SUPERVISED_SETTINGS = {*INFERENCE_SETTINGS, *_VIDEO_AND_VIEW_SETTINGS, "classes", "keep", "bayes_weight"}


class TrainConfig(Architecture):
    """The settings of supervised training. The defaults are those of the `fast` preset, without its length."""

    COMMAND: ClassVar[str] = "train"
    UNUSED: ClassVar[frozenset[str]] = frozenset()
    """The inherited settings that a subclass refuses."""
    PRESET: ClassVar[dict[str, Any]] = {}
    """A subclass's defaults, which override the preset."""

    classes: Literal["auto", "merged"] | Annotated[tuple[str, ...], Field(min_length=1)] = "auto"
    """The classes to count: "auto" for each labeled class, "merged" for all as one, or comma-separated names, which
    excludes the other classes."""
    init: str = "auto"
    """Initial weights: a .pth or safetensors file, a run or converted directory, "random", or "auto" for the
    backbone's pretrained weights (from Hugging Face, or a base.pth beside the data)."""
    freeze: Literal["auto", "nothing", "early", "backbone"] = "auto"
    """The layers that are not trained. "auto" is the early layers of a pretrained backbone, and otherwise nothing."""
    backbone_norm: Literal["auto", "stored", "batch"] = "auto"
    """The backbone's batch-norm statistics in training. "auto" uses the stored ones of pretrained weights."""

    steps: PositiveInt | None = None
    """Run length, in optimizer steps."""
    epochs: PositiveFloat | None = None
    """Run length, in passes over the training images."""
    minutes: PositiveFloat | None = None
    """Run length, in wall time for the whole command."""
    seeds: PositiveInt = 1
    """The number of ensemble members. Member k has the seed `seed + k`."""
    seed: Seed = 0
    """The first member's seed."""
    split_seed: Seed = 0
    """The seed of the validation split, which all members share."""
    batch_size: PositiveInt = 8
    """Images or crops per step and member."""
    precision: Literal["fast", "float32"] = "fast"
    """Training precision: "fast" uses bfloat16 where the device supports it. Validation is always float32."""

    learning_rate: PositiveFloat = 3e-3
    """The peak learning rate."""
    final_rate_share: Fraction = 0.01
    """The final learning rate of the cosine schedule, as a fraction of the peak. 1 is a constant rate."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The fraction of the steps over which the learning rate rises linearly."""
    backbone_rate_share: NonNegativeFloat | Literal["auto"] = "auto"
    """The backbone's learning rate relative to the decoder's. "auto" lowers it for pretrained weights."""
    weight_decay: NonNegativeFloat = 1e-2
    """The weight decay coefficient."""
    optimizer: Literal["muon", "adamw", "adam"] = "muon"
    """Plain "adam" adds the weight decay to the clipped gradient, as PyTorch's Adam does."""
    clip: NonNegativeFloat = 0
    """The maximum global gradient norm. 0 disables clipping."""
    averaging: Fraction = 0.1
    """The horizon of the weights' exponential moving average, as a fraction of the steps. 0 disables it."""

    loss: Annotated[str, build_name_validator(Literal[("weights", *LOSSES)])] = "weights"
    """A single density loss that replaces the weighted sum of the terms below: a term's name, or a function of
    (predicted, target) as module:name."""
    l1_weight: NonNegativeFloat = 0
    """Absolute error of each cell, on the scaled density."""
    mse_weight: NonNegativeFloat = 0
    """Squared error of each cell, on the scaled density."""
    pixel_mse_weight: NonNegativeFloat = 0
    """MPCount's loss: the mean squared error of 1000 times the density of each pixel."""
    poisson_weight: NonNegativeFloat = 1
    """Poisson deviance of each cell."""
    count_weight: NonNegativeFloat = 0
    """Absolute error of the count."""
    blocks_weight: NonNegativeFloat = 1
    """Error of the counts in blocks of 32, 64 and 128 pixels."""
    zip_weight: NonNegativeFloat = 0
    """Zero-inflated Poisson likelihood. Needs output = "zero-inflated"."""
    bayes_weight: NonNegativeFloat = 0
    """The Bayesian loss, which needs point labels."""
    patch_weight: NonNegativeFloat = 10
    """The patch classifier's cross-entropy, with patch_gate."""
    consistency_weight: NonNegativeFloat = 10
    """The mean squared difference of two views' attention, with two_views and a memory bank."""
    flow_weight: NonNegativeFloat = 0
    """Error of an auxiliary head that predicts each object's optical flow in a video."""

    resolution: PositiveFloat | Literal["auto"] = "auto"
    """The factor by which images are resized for the network. "auto" derives it from the objects' spacing."""
    crop: PositiveInt | Literal["auto", "whole"] = "auto"
    """The side of a training crop, in resized pixels."""
    kernel_width: NonNegativeFloat | Literal["auto"] = "auto"
    """The standard deviation of each point's Gaussian kernel, in resized pixels."""
    focus: Fraction = 0.5
    """The fraction of crops that are placed around a random object, which oversamples dense regions."""
    paste: Fraction | Literal["auto"] = "auto"
    """The fraction of crops onto which another crop's objects are pasted. "auto" is 1 if the images show one
    fixed view of small objects, and otherwise 0."""
    flip: bool = True
    """Flip half the training crops horizontally."""
    zoom: Annotated[float, Field(ge=1, le=MAX_ZOOM)] = 1.8
    """Half the crops are scaled up or down by at most this factor."""
    brightness: Fraction = 0.3
    """The maximum relative change of a crop's brightness."""
    contrast: Fraction = 0.3
    """The maximum relative change of a crop's contrast."""
    colour: Fraction = 0.3
    """The strength of random tints and tone curves. Half this fraction of the crops is converted to grayscale."""
    two_views: bool = False
    """MPCount's second view of each crop, with color jitter, blur and sharpening."""
    frame_stride: Annotated[int, Field(ge=1, le=4)] = 2
    """The maximum frame stride of a video window in training; some windows repeat one frame. 1 keeps the frame
    rate."""
    reverse: bool = True
    """Reverse half the video windows in time."""

    evaluations: PositiveInt | Literal["epoch"] = 4
    """The number of evaluations during the run, or "epoch" for one after each epoch."""
    keep: Literal["last", "validation", "training-loss"] = "last"
    """The weights that each member keeps: the last, or those of its best evaluation by this metric."""
    flip_average: bool = True
    """Average the predictions for an image and its horizontal flip."""
    count_factor: bool = True
    """Multiply each class's counts by a factor fitted on validation images (and training images, if those are few)."""
    threshold: bool = True
    """Zero the low-count blocks of each class's map, if that significantly lowers the validation error."""

    @property
    def class_names(self) -> tuple[str, ...]:
        return UNNAMED if isinstance(self.classes, str) else self.classes

    @property
    def model(self) -> ModelConfig:
        architecture = {name: getattr(self, name) for name in Architecture.model_fields}
        return ModelConfig(**architecture, channels=len(self.class_names), flow_head=self.flow_weight > 0)

    @property
    def loss_weights(self) -> dict[str, float]:
        """The weight of each loss term."""
        auxiliary = ["flow"] + ["patch"] * self.patch_gate + ["consistency"] * bool(self.two_views and self.memory)
        names, selected = ([*LOSSES, *auxiliary], {}) if self.loss == "weights" else (auxiliary, {self.loss: 1.0})
        return selected | {name: weight for name in names if (weight := getattr(self, f"{name}_weight"))}

    @property
    def hyperparams(self) -> dict[str, Any]:
        """The values that a step takes as arrays, so that the members of one ensemble may differ in them."""
        return {name: getattr(self, name) for name in OPTIMIZER_HYPERPARAMS} | self.loss_weights

    @property
    def frame_span(self) -> int:
        """The number of consecutive frames that a window is sampled from."""
        return max(1 + (self.frames - 1) * self.frame_stride, 3 if self.flow_weight else 1)

    @field_validator("classes", mode="before")
    @classmethod
    def _split_names(cls, value: object) -> object:
        if isinstance(value, str) and value not in ("auto", "merged"):
            return [name for name in value.split(",") if name.strip()]
        return value

    @model_validator(mode="after")
    def _check_losses(self) -> Self:
        if self.loss == "weights" and not any(getattr(self, f"{name}_weight") for name in LOSSES):
            raise ValueError("every loss weight is 0")
        if self.patch_gate and not self.patch_weight:
            raise ValueError("patch_gate needs a patch_weight above 0")
        if self.error_mask and not self.two_views:
            raise ValueError("error_mask compares two views, so it needs two_views")
        if "zip" in self.loss_weights and self.output != "zero-inflated":
            raise ValueError('the zip loss needs output = "zero-inflated"')
        return self


class PretrainingConfig(TrainConfig):
    """The settings of self-supervised pretraining."""

    COMMAND = "pretrain"
    UNUSED = frozenset(
        {*Architecture.model_fields, *_SUPERVISED_SETTINGS, *(f"{name}_weight" for name in (*LOSSES, "patch"))}
        | {"loss", "kernel_width", "focus", "paste", "split_seed"}
    ) - {"backbone"}
    PRESET: ClassVar[dict[str, Any]] = {"focus": 0, "paste": 0, "keep": "last"}

    primitives: PositiveInt = 128
    """The number of visual primitives that the network learns to count."""
    margin: PositiveFloat = 10
    """The minimum squared distance between the count vectors of two images."""
    grey: Fraction = 0.67
    """The fraction of examples whose images are all converted to grayscale."""

    @property
    @override
    def model(self) -> ModelConfig:
        return ModelConfig(backbone=self.backbone, decoder="baseline", density_scale=1, channels=self.primitives)

    @property
    @override
    def loss_weights(self) -> dict[str, float]:
        return {"agreement": 1, "contrast": 1, "size": 0}

    @property
    @override
    def frame_span(self) -> int:
        return 1


class AdaptationConfig(TrainConfig):
    """The settings of low-rank adaptation."""

    COMMAND = "adapt"
    UNUSED = frozenset(
        {*Architecture.model_fields, *_SUPERVISED_SETTINGS}
        | {
            "init",
            "freeze",
            "backbone_norm",
            "backbone_rate_share",
            "resolution",
            "optimizer",
            "weight_decay",
            "evaluations",
        }
    )
    PRESET: ClassVar[dict[str, Any]] = {
        "steps": 300,
        "batch_size": 4,
        "learning_rate": 3e-2,
        "optimizer": "adamw",
        "weight_decay": 0,
        "evaluations": 1,
        # Focused crops and strong photometric augmentation make a run this short overcount.
        "focus": 0,
        "colour": 0,
        "brightness": 0.1,
        "contrast": 0.1,
        "zoom": 1.3,
        "freeze": "nothing",
        "backbone_norm": "stored",
        "backbone_rate_share": 1,
    }

    rank: Annotated[int, Field(ge=1, le=64)] = 4
    """The rank of each layer's update."""
    layers: Annotated[PositiveInt | str, Field(union_mode="left_to_right")] = 12
    """The number of layers to adapt, selected by gradient magnitude on the new images; or comma-separated name
    patterns, such as "decoder.*"."""
    most_shift: NonNegativeFloat = 1.0
    """The maximum norm of the update to each adapted layer's bias."""
    locality_weight: NonNegativeFloat = 1
    """The weight of the distillation loss on the control images."""

    @property
    @override
    def loss_weights(self) -> dict[str, float]:
        return super().loss_weights | {"locality": self.locality_weight}
