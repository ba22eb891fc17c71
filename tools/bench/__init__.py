"""`run.py bench`: Slipstream beside stock ComfyUI and its TorchCompileModel, through the HTTP API."""

from __future__ import annotations

import argparse
import platform

import torch

from . import editing, quality, scale, speed

PARTS = {
    "sd15": speed.sd15,
    "precisions": speed.precisions,
    "quality": quality.quality,
    "engines": speed.engines,
    "patches": speed.patches,
    "sizes": speed.sizes,
    "vae": speed.vae,
    "families": speed.families,
    "starts": editing.starts,
    "swaps": editing.swaps,
    "editing": editing.editing,
    "scale": scale.scale,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.py bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}; by default sd15")
    names = parser.parse_args().parts or ["sd15"]
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"unknown part {unknown[0]}. Choose from: {', '.join(PARTS)}.")
    device = (
        torch.cuda.get_device_name()
        if torch.cuda.is_available()
        else f"{torch.get_num_threads()} {platform.machine()} cores"
    )
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {device}", flush=True)
    for name in names:
        print(f"\n## {name}\n\n{PARTS[name].__doc__}\n", flush=True)
        PARTS[name]()
