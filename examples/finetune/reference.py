"""Records timm's logits for the image that reference.rs makes.

python examples/finetune/reference.py model.safetensors > examples/finetune/reference.json
"""

import hashlib
import json
import sys
from pathlib import Path

import timm
import torch
from safetensors.torch import load_file

SIDE = 224


def main() -> None:
    checkpoint = Path(sys.argv[1])
    net = timm.create_model("resnet18").eval()
    net.load_state_dict(load_file(checkpoint))
    image = (torch.arange(3 * SIDE * SIDE) * 7 % 251 / 64 - 2).reshape(1, 3, SIDE, SIDE)
    reference = {
        "pytorch": torch.__version__,
        "sha256": hashlib.sha256(checkpoint.read_bytes()).hexdigest(),
        "logits": [round(logit, 6) for logit in net(image)[0].tolist()],
    }
    print(json.dumps(reference))


if __name__ == "__main__":
    main()
