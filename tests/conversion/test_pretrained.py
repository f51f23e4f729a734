"""The reference models have random weights, so these tests need no network access."""

import pytest
import safetensors.torch
import timm
import torch
import transformers

from convert.backbones import compute_feature_errors
from jaxcount.conversion import pretrained
from jaxcount.conversion.checkpoints import read_pretrained_model
from jaxcount.conversion.tensors import read_tensors
from tests.fixtures import randomize_batch_norms


def build_reference_model(backbone):
    torch.manual_seed(0)
    if backbone == "dinov2-small":
        config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, layerscale_value=0.5)
        return transformers.Dinov2Model(config).eval()
    model = timm.create_model(pretrained.REPOSITORIES[backbone].removeprefix("timm/")).eval()
    randomize_batch_norms(model)
    return model


@pytest.mark.parametrize("backbone", pretrained.REPOSITORIES)
def test_backbones_match_reference_models(backbone, tmp_path):
    model = build_reference_model(backbone)
    if backbone == "dinov2-small":
        model.save_pretrained(tmp_path)
    else:
        safetensors.torch.save_model(model, tmp_path / pretrained.WEIGHTS_FILENAME)
    assert read_pretrained_model(tmp_path).manifest.model.backbone == backbone
    assert (
        max(compute_feature_errors(backbone, model, read_tensors(tmp_path / pretrained.WEIGHTS_FILENAME), (112, 224)))
        < 1e-4
    )


def test_failed_download_error_lists_alternatives(cli, contest, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    error = cli("train", "--data", contest, "--out", tmp_path / "run", fails=True)
    assert all(text in error for text in ("not cached", "--init DIRECTORY", "--init random"))
    assert not (tmp_path / "run").exists()


def test_resnet34_is_not_detected_as_resnet18(cli, tmp_path):
    with torch.device("meta"):  # Detection reads only the keys.
        keys = timm.create_model("resnet34").state_dict()
    safetensors.torch.save_file({key: torch.zeros(1) for key in keys}, tmp_path / "deep.safetensors")
    assert "a ResNet other than" in cli("convert", tmp_path / "deep.safetensors", tmp_path / "out", fails=True)
