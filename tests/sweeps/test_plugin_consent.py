"""A file imports code only with `allow_code`."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import jaxcount
from jaxcount.config import plugins
from jaxcount.config.options import RunOptions
from tests.fixtures import SMALL_CONFIG, format_flags

STORED = Path(__file__).parents[1] / "stored/format1"


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    """Holds `untrusted.py`, whose import raises."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "untrusted.py").write_text("raise RuntimeError('was imported')")
    return tmp_path


@pytest.mark.parametrize("setting", ["backbone", "decoder", "loss"])
@pytest.mark.parametrize(
    ("command_name", "template"),
    [
        ("train", '{} = "untrusted:X"'),
        ("sweep", '{} = "untrusted:X"'),
        ("sweep", '[grid]\n{} = ["untrusted:X"]'),
        ("sweep", '[variants.a]\n[variants.b]\n{} = "untrusted:X"'),
    ],
)
def test_plugin_in_a_file_is_refused(cli, plugin_directory, command_name, template, setting):
    (file := plugin_directory / "settings.toml").write_text(template.format(setting))
    arguments = ["--config", file] if command_name == "train" else [file]
    error = cli(command_name, *arguments, "--out", plugin_directory / "out", fails=True)
    assert f"{file}: needs plugin code (untrusted:X)" in error
    assert str(plugin_directory) not in sys.path
    assert not (plugin_directory / "out").exists()


@pytest.mark.parametrize("consent", [{"allow_code": True}, {"decoder": "untrusted:X"}])
def test_allow_code_or_an_explicit_name_imports_from_the_config_directory(contest, plugin_directory, consent):
    (file := plugin_directory / "settings.toml").write_text('backbone = "tiny"\ndecoder = "untrusted:X"')
    with pytest.raises(jaxcount.JaxcountError, match="was imported"):
        jaxcount.fit(contest, plugin_directory / "out", config=file, **consent)


@pytest.mark.parametrize("settings", [{}, {"decoder": "flax:X"}])
def test_config_directory_stays_off_the_path_unless_it_is_needed(plugin_directory, settings):
    (file := plugin_directory / "settings.toml").write_text("steps = 1")
    RunOptions.from_arguments(None, plugin_directory / "out", settings, {}, config=file)
    assert str(plugin_directory) not in sys.path


def set_stored_decoder(run):
    manifest = json.loads((run / "run.json").read_bytes())
    manifest["model"]["decoder"] = "untrusted:X"
    (run / "run.json").write_text(json.dumps(manifest))


def test_resume_does_not_import_a_stored_name(contest, run, plugin_directory):
    plugins.append_import_path(plugin_directory)
    set_stored_decoder(out := shutil.copytree(run, plugin_directory / "run"))
    with pytest.raises(jaxcount.JaxcountError, match="which its settings do not specify"):
        jaxcount.fit(contest, out, resume=True, **SMALL_CONFIG)


def test_adapt_and_init_do_not_import_a_stored_name(cli, contest, run, plugin_directory):
    plugins.append_import_path(plugin_directory)
    set_stored_decoder(source := shutil.copytree(run, plugin_directory / "run"))
    for command in (("adapt", source, "--control", contest), ("train", *format_flags(init=source))):
        assert "needs plugin code" in cli(*command, "--data", contest, "--out", plugin_directory / "out", fails=True)


def test_sweep_does_not_import_a_stored_name(cli, plugin_directory):
    plugins.append_import_path(plugin_directory)
    out = shutil.copytree(STORED / "sweep", plugin_directory / "sweep")
    set_stored_decoder(next((out / "runs").iterdir()))
    assert "that its variant does not" in cli("sweep", STORED / "sweep.toml", "--out", out, fails=True)
