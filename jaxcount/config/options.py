"""The validated arguments of a training command or function, before any data is read."""

import importlib.util
import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from jaxcount.arguments import build_argument_error, check_booleans, parse_optional_path, parse_path
from jaxcount.config import plugins
from jaxcount.config.presets import ConfigLayer, load_config, read_config_file
from jaxcount.config.training import TrainConfig
from jaxcount.errors import JaxcountError

if TYPE_CHECKING:
    import optax

DEMO_DATA = "synthetic"


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What to train on, where to write the run, and the unresolved settings."""

    data: Any
    """A tuple of paths, or any other argument of `jaxcount.data.read_datasets`."""
    output_directory: Path
    preset: str
    layers: tuple[ConfigLayer, ...] = ()
    config_class: type[TrainConfig] = TrainConfig
    optimizer: "optax.GradientTransformation | None" = None
    resume: bool = False
    overwrite: bool = False
    allow_code: bool = False
    tensorboard: bool = False
    callbacks: Sequence[Callable[[Any], object]] = ()
    start_time: float = field(default_factory=time.monotonic)
    """The `time.monotonic` value from which `minutes` is measured."""

    @classmethod
    def from_arguments(
        cls,
        data: Any,
        out: object,
        settings: Mapping[str, Any],
        flags: Mapping[str, Any],
        config_class: type[TrainConfig] = TrainConfig,
        *,
        preset: str | None = None,
        config: object = None,
        callbacks: Sequence[Callable[[Any], object]] = (),
        start_time: float | None = None,
    ) -> Self:
        """Validates the arguments of `jaxcount.fit`. `flags` are resume, overwrite, allow_code and tensorboard."""
        check_booleans(**flags)
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise build_argument_error("callbacks", "a list of functions", callbacks)
        if flags.get("tensorboard") and not importlib.util.find_spec("tensorboardX"):
            raise JaxcountError("--tensorboard needs tensorboardX: pip install 'jaxcount[tensorboard]'")

        data = _normalize_paths(DEMO_DATA if data is None else data)
        overrides = {name: convert_setting(name, value) for name, value in settings.items() if value is not None}
        optimizer = None if isinstance(overrides.get("optimizer", ""), str) else overrides.pop("optimizer")
        config_path = parse_optional_path("config", config)
        file_settings = read_config_file(config_path)
        is_demo = config_class is TrainConfig and _get_paths(data) == (DEMO_DATA,)
        file_preset = file_settings.pop("preset", "demo" if is_demo else "fast")
        preset, layers = preset or file_preset, ((config_path, file_settings), ("options", overrides))
        # An invalid setting is refused before the slow imports.
        load_config(preset, *layers, config_class=config_class)
        if optimizer is not None:
            _check_optimizer(optimizer, file_settings | overrides, config_class)
        if config_path:
            _authorize_plugins(config_path, file_settings, overrides, flags.get("allow_code", False))
        if out is None:
            name = preset if config_class is TrainConfig else config_class.__name__.removesuffix("Config").lower()
            out = _select_default_directory(name, reuse=flags.get("resume", False) or flags.get("overwrite", False))
        return cls(
            data=data,
            output_directory=parse_path("out", out),
            preset=preset,
            layers=layers,
            config_class=config_class,
            optimizer=optimizer,
            callbacks=tuple(callbacks),
            start_time=start_time or time.monotonic(),
            **flags,
        )

    @property
    def data_paths(self) -> tuple[str, ...]:
        return _get_paths(self.data)

    @property
    def is_demo(self) -> bool:
        return self.data_paths == (DEMO_DATA,)

    def load_config(self, *defaults: ConfigLayer) -> Any:
        """Returns the config, with `defaults` layered between the preset and the user's settings."""
        return load_config(self.preset, *defaults, *self.layers, config_class=self.config_class)


def convert_setting(name: str, value: Any) -> Any:
    """Converts a path or a plugin object to the string that a config stores."""
    if name in plugins.PLUGIN_SETTINGS and callable(value):
        return plugins.register_plugin(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _normalize_paths(data: Any) -> Any:
    """Returns a tuple of strings if `data` is a path or a list of paths, and otherwise `data`."""
    sources = data if isinstance(data, list | tuple) else [data]
    return tuple(map(os.fspath, sources)) if all(isinstance(each, str | os.PathLike) for each in sources) else data


def _get_paths(data: Any) -> tuple[str, ...]:
    return data if isinstance(data, tuple) and all(isinstance(source, str) for source in data) else ()


def _check_optimizer(optimizer: object, settings: Mapping[str, Any], config_class: type[TrainConfig]) -> None:
    import optax

    if "optimizer" in config_class.UNUSED:
        raise JaxcountError(f"optimizer is not a setting of {config_class.COMMAND}")
    if not isinstance(optimizer, optax.GradientTransformation):
        raise build_argument_error("optimizer", "a name or an Optax optimizer such as optax.lion(1e-4)", optimizer)
    replaced = {"learning_rate", "final_rate_share", "warmup", "backbone_rate_share", "weight_decay", "clip"}
    if ignored := settings.keys() & replaced:
        raise JaxcountError(f"{min(ignored)} has no effect with a custom optimizer; set it in the optimizer instead")


def _authorize_plugins(path: Path, file_settings: dict[str, Any], overrides: dict[str, Any], allow_code: bool) -> None:
    """Refuses plugins that only the file at `path` names, and adds its directory to `sys.path` if that is trusted.

    The directory is not added otherwise, because a library's optional import could resolve to a file in it.
    """
    explicit = plugins.list_plugin_names(overrides)
    if not allow_code:
        names = plugins.list_plugin_names(file_settings | overrides)
        plugins.reject_plugins(path, [name for name in names if name not in explicit])
    if allow_code or any(plugins.is_plugin_only_in(name, path.parent) for name in explicit):
        plugins.append_import_path(path.parent)


def _select_default_directory(name: str, reuse: bool) -> Path:
    """Returns the first of runs/NAME, runs/NAME-2 and so on that is unused or, with `reuse`, the last that exists."""
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    for candidate, successor in itertools.pairwise(candidates):
        if not candidate.exists() or (reuse and not successor.exists()):
            break
    return candidate
