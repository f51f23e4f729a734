import os
import runpy

import numpy as np
import pytest
import safetensors.torch
import torch

import jaxcount
from convert.parity import TOLERANCE, compute_layer_errors
from jaxcount.conversion.checkpoints import import_checkpoint
from jaxcount.conversion.tensors import read_tensors
from jaxcount.runs.transaction import load_weights
from tests.fixtures import assert_same_weights, build_torch_model


@pytest.mark.parametrize(("decoder", "scale"), [("baseline", 100), ("dilated", 100), ("unet", 300)])
def test_import_and_export_preserve_predictions(cli, tmp_path, decoder, scale):
    model = build_torch_model(decoder)
    torch.save(model.state_dict(), tmp_path / "model.pth")
    assert cli("convert", tmp_path / "model.pth", tmp_path / "run")["density_scale"] == scale

    image = np.random.default_rng(0).integers(256, size=(76, 100, 3), dtype=np.uint8)
    expected = model(torch.tensor(image).permute(2, 0, 1)[None] / 255).detach().numpy()[0, 0] / scale
    assert expected.max() > 0
    np.testing.assert_allclose(jaxcount.load(tmp_path / "run").density(image), expected, atol=1e-4 * expected.max())

    cli("export", tmp_path / "run", tmp_path / "exported.pth")
    torch.testing.assert_close(torch.load(tmp_path / "exported.pth", weights_only=True), model.state_dict())


def test_export_folds_the_density_scale_into_the_output_layer(cli, tmp_path):
    state = build_torch_model("dilated").state_dict()
    torch.save(state, tmp_path / "model.pth")
    cli("convert", tmp_path / "model.pth", tmp_path / "run", "--scale", 25)
    cli("export", tmp_path / "run", tmp_path / "exported.pth")
    expected = state | {key: state[key] * 100 / 25 for key in ("decoder.out.weight", "decoder.out.bias")}
    torch.testing.assert_close(torch.load(tmp_path / "exported.pth", weights_only=True), expected)


def test_parity_command_prints_every_layer(contest, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["convert", str(contest / "base.pth"), str(tmp_path / "base")])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("convert", run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    errors = [float(line.split()[-1]) for line in lines if line.startswith("feature_extraction")]
    assert len(errors) == 4
    assert max(errors) < 1e-4
    with pytest.raises(jaxcount.JaxcountError, match="only a backbone"):
        jaxcount.load(tmp_path / "base")


def test_parity_check_finds_first_mismatched_layer(contest):
    manifest, weights = import_checkpoint(contest / "base.pth")
    weights["backbone.conv3.kernel"] = weights["backbone.conv3.kernel"].swapaxes(1, 2)
    errors = compute_layer_errors(manifest, weights, read_tensors(contest / "base.pth"))
    assert [error < TOLERANCE for error in errors.values()] == [True, True, False, False, False]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_import_handles_wrappers_half_precision_and_extra_keys(cli, tmp_path, dtype):
    half = {name: tensor.to(dtype) for name, tensor in build_torch_model(None).state_dict().items()}
    torch.save({name: tensor.float() for name, tensor in half.items()}, tmp_path / "clean.pth")
    wrapped = {f"module.{name}": tensor for name, tensor in half.items()} | {"module.head.weight": torch.ones(3)}
    torch.save({"epoch": 3, "state_dict": wrapped}, tmp_path / "wrapped.pth")
    safetensors.torch.save_file(wrapped, tmp_path / "wrapped.safetensors")
    for name in ("wrapped.pth", "wrapped.safetensors"):
        cli("convert", tmp_path / name, tmp_path / "out", "--overwrite")
        assert_same_weights(load_weights(tmp_path / "out"), import_checkpoint(tmp_path / "clean.pth").weights)
    assert "already holds a run" in cli("convert", tmp_path / "clean.pth", tmp_path / "out", fails=True)
    assert "is not a run" in cli("convert", tmp_path / "clean.pth", tmp_path, "--overwrite", fails=True)


def test_error_lists_missing_tensors_and_wrong_shapes(cli, tmp_path):
    state = build_torch_model(None).state_dict()
    del state["feature_extraction.conv2.bias"]
    state["feature_extraction.conv3.weight"] = torch.zeros(128, 64, 5, 5)
    torch.save(state, tmp_path / "bad.pth")
    error = cli("convert", tmp_path / "bad.pth", tmp_path / "out", fails=True)
    assert "feature_extraction.conv2.bias is missing" in error
    assert "feature_extraction.conv3.weight has the shape (128, 64, 5, 5), not (128, 64, 3, 3)" in error
    assert not (tmp_path / "out").exists()


def test_loading_executes_no_code(cli, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"weight": DirectoryCreator()}, tmp_path / "code.pth")
    assert "would run code" in cli("convert", tmp_path / "code.pth", tmp_path / "out", fails=True)
    assert not (tmp_path / "created").exists()


def test_unknown_decoder_is_omitted(cli, tmp_path):
    state = build_torch_model("baseline").state_dict() | {"feature_decoder.conv6.weight": torch.zeros(1, 1, 3, 3)}
    torch.save(state, tmp_path / "deeper.pth")
    assert "decoder" not in cli("convert", tmp_path / "deeper.pth", tmp_path / "out")
    assert "only its backbone" in cli.err
