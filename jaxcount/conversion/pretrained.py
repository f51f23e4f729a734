"""The Hugging Face repositories of the pretrained backbones."""

import logging
from pathlib import Path

from jaxcount.errors import JaxcountError

log = logging.getLogger(__name__)

REPOSITORIES = {
    "mobilenetv4": "timm/mobilenetv4_conv_small.e2400_r224_in1k",
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "dinov2-small": "facebook/dinov2-small",
}
WEIGHTS_FILENAME = "model.safetensors"


def fetch_backbone_weights(backbone: str) -> Path:
    """Returns the path of the weights of `backbone` in the Hugging Face cache, downloading them on a cache miss."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository = REPOSITORIES[backbone]
    if isinstance(cached := try_to_load_from_cache(repository, WEIGHTS_FILENAME), str):
        return Path(cached)
    log.info("Downloading %s.", repository)
    try:
        return Path(hf_hub_download(repository, WEIGHTS_FILENAME))
    except Exception as error:  # The hub client propagates its HTTP library's exceptions.
        raise JaxcountError(
            f"the {backbone} weights are not cached, and downloading them failed ({type(error).__name__}). "
            f"Connect to the network once; or copy {WEIGHTS_FILENAME} "
            f"from https://huggingface.co/{repository} and pass its "
            "directory as --init DIRECTORY; or train from scratch with --init random"
        ) from error
