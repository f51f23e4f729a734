"""Plugins: user-defined backbones, decoders and losses, which a config stores as `module:Name`."""

import importlib
import importlib.machinery
import importlib.util
import itertools
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from jaxcount.errors import JaxcountError

log = logging.getLogger(__name__)

PLUGIN_SETTINGS = ("backbone", "decoder", "loss")
_PLUGIN_NAME = re.compile(r"\w+(\.\w+)*:\w+")
_REVISION_SUFFIX = re.compile(r"__\d+$")
_LIBRARIES = sys.stdlib_module_names | {"beartype", "flax", "jax", "jaxcount", "jaxlib", "jaxtyping", "numpy", "optax"}

_plugins: dict[str, Any] = {}
"""A name is never rebound, because models and compiled programs are cached by it."""


def is_plugin_name(name: str) -> bool:
    """Returns whether `name` has the form `module:Name`."""
    return _PLUGIN_NAME.fullmatch(name) is not None


def register_plugin(plugin: object) -> str:
    """Returns the `module:Name` under which a config stores `plugin`, and under which this process loads it.

    Args:
        plugin: A class, function or other callable. It need not be importable. If another object already has its
            name, as after a notebook cell is run again, the result has the suffix `__2`, `__3` and so on.
    """
    if not callable(plugin):
        raise JaxcountError(f"a backbone, decoder or loss must be a name, a class or a function, not {plugin!r}")
    if known_name := next((name for name, known in _plugins.items() if known is plugin), None):
        return known_name
    if isinstance(plugin, partial):  # Its name must not import the wrapped callable without the bound arguments.
        module, attribute = getattr(plugin.func, "__module__", None), f"partial_{_get_qualified_name(plugin.func)}"
    else:
        module, attribute = getattr(plugin, "__module__", None), _get_qualified_name(plugin)
    module = ".".join(re.findall(r"\w+", module or "")) or "__main__"
    base_name = f"{module}:{'_'.join(re.findall(r'\w+', attribute))}"
    names = itertools.chain([base_name], (f"{base_name}__{revision}" for revision in itertools.count(2)))
    name = next(name for name in names if name not in _plugins)
    _plugins[name] = plugin
    return name


def load_plugin(name: str) -> Any:
    """Returns the plugin that is registered as `name`, or else imports it."""
    if name not in _plugins:
        _plugins[name] = _import_plugin(name)
    return _plugins[name]


def read_plugin_source(name: str) -> bytes:
    """Returns the content of the file that defines plugin `name`, so that a cache key can include it."""
    load_plugin(name)
    path = getattr(sys.modules.get(name.partition(":")[0]), "__file__", None)
    return Path(path).read_bytes() if path else b""


def list_plugin_names(settings: Mapping[str, object]) -> list[str]:
    """Returns the values in unvalidated `settings` that would be imported."""
    values = (settings.get(name) for name in PLUGIN_SETTINGS)
    return [value for value in values if isinstance(value, str) and is_plugin_name(value)]


def reject_plugins(source: object, names: Sequence[str]) -> None:
    """Raises if `source`, a run or a config file, has any plugin `names`."""
    if names:
        raise JaxcountError(
            f"{source}: needs plugin code ({', '.join(dict.fromkeys(names))}), which loading would run. "
            "If you trust it, add --allow-code (in Python, allow_code=True)"
        )


def is_plugin_only_in(name: str, directory: Path) -> bool:
    """Returns whether the module of plugin `name` is in `directory` and not on the import path. Imports nothing."""
    package = name.partition(":")[0].partition(".")[0]
    find_spec = importlib.machinery.PathFinder.find_spec
    if package in sys.modules or importlib.util.find_spec(package) or find_spec(package, [str(Path.cwd())]):
        return False
    return find_spec(package, [str(directory.resolve())]) is not None


def append_import_path(directory: Path) -> None:
    """Appends `directory` to `sys.path`, last so that its files cannot shadow an installed module."""
    if (entry := str(directory.resolve())) not in sys.path:
        sys.path.append(entry)
    importlib.invalidate_caches()


@contextmanager
def wrap_plugin_errors(*names: str) -> Iterator[None]:
    """Converts an exception to a `JaxcountError` with the plugin `names` and the innermost line of user code.

    Without `names`, exceptions propagate unchanged.
    """
    try:
        yield
    except Exception as error:
        if not names or isinstance(error, JaxcountError):
            raise
        cause = str(error).strip().partition("\n")[0]
        locations = [
            f" ({frame.f_code.co_filename}, line {line_number})"
            for frame, line_number in traceback.walk_tb(error.__traceback__)
            if (module := frame.f_globals.get("__name__")) and module.partition(".")[0] not in _LIBRARIES
        ]
        raise JaxcountError(
            f"{' with '.join(names)}: fails with {type(error).__name__}: {cause}{''.join(locations[-1:])}"
        ) from error


def _get_qualified_name(plugin: Callable[..., Any]) -> str:
    return getattr(plugin, "__qualname__", None) or f"{type(plugin).__qualname__}_instance"


def _import_plugin(name: str) -> Any:
    """A revision suffix has no meaning in another process, so the name without it is used."""
    base_name = _REVISION_SUFFIX.sub("", name)
    module_name, _, attribute = base_name.partition(":")
    append_import_path(Path())
    with wrap_plugin_errors(name):
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise JaxcountError(
                f"{name}: found no module {module_name} in the current directory or on PYTHONPATH"
            ) from error
        log.info("%s is loaded from %s.", name, getattr(module, "__file__", "the interpreter"))
        plugin = getattr(module, name.partition(":")[2], None) or getattr(module, attribute, _plugins.get(base_name))
    if plugin is None:
        raise JaxcountError(
            f"{name}: module {module_name} does not define {attribute}. If it was defined in a script, a notebook or "
            "a function, define it in this process and pass it to jaxcount.functional.register_plugin first"
        )
    return plugin
