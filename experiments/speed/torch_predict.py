"""The PyTorch equivalent of `jaxcount predict` with the default model. Arguments: WEIGHTS IMAGE."""

import sys

import numpy as np
import torch
from PIL import Image, ImageOps

from experiments.speed.torch_networks import TorchNetwork

if __name__ == "__main__":
    model = TorchNetwork("mobilenetv4", "pyramid").eval()
    model.load_state_dict(torch.load(sys.argv[1]))
    pixels = torch.from_numpy(np.array(ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB")))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.inference_mode():
        print(model.to(device)(torch.stack([pixels, pixels.flip(1)]).to(device)).sum().item() / 2)
