"""Makes a sample workflow run in seconds: small generated models, small sizes and few steps.

Text and image encoders other than SD1.5's have a fixed, large size, so seeded tensors stand in for them.
"""

from __future__ import annotations

import copy
import json
from typing import Any

from . import models, paths
from .prompts import Prompt, prompt_for
from .scenes import texts

SAMPLES = sorted(path.stem for path in (paths.PACK / "workflows/api").glob("*.json"))
_FAMILIES = {"sdxl": "sdxl", "flux": "flux", "wan-video": "wan", "svd": "svd"}
_LIMITS = {"width": 64, "height": 64, "length": 5, "video_frames": 2, "steps": 2}


def api_twin(name: str) -> Prompt:
    return json.loads((paths.PACK / f"workflows/api/{name}.json").read_bytes())


def shrunk(name: str) -> Prompt:
    prompt, family = copy.deepcopy(api_twin(name)), _FAMILIES.get(name, "sd15")
    for node_id, entry in list(prompt.items()):
        inputs = entry["inputs"]
        inputs |= {key: min(inputs[key], limit) for key, limit in _LIMITS.items() if key in inputs}
        inputs |= {
            key: _file(key, family, int(node_id)) for key in inputs if key.endswith("_name") and key != "sampler_name"
        }
        if entry["class_type"] == "CLIPTextEncode" and family != "sd15":
            (prompt[node_id],) = prompt_for(texts(family)[int(node_id) % 2]).values()
        elif entry["class_type"] == "LoadImage":
            prompt[node_id] = {"class_type": "SeededImage", "inputs": {"seed": 0}}
        elif "clip_vision" in inputs:
            prompt["vision"] = {"class_type": "SeededClipVision", "inputs": {"seed": 0}}
            inputs["clip_vision"] = ["vision", 0]
    return prompt


def _file(input_name: str, family: str, number: int) -> Any:
    network = f"{family}-small"
    match input_name:
        case "ckpt_name":
            return models.checkpoint(network, variant="whole" if family == "sd15" else "with-vae")
        case "unet_name":
            return models.diffusion_model(network)
        case "vae_name":
            return models.vae(family)
        case "lora_name":
            return models.lora(models.checkpoint(network), seed=number)
        case "control_net_name":
            return models.control_net(models.checkpoint(network))
    return None  # A text encoder, whose loader nothing uses any more.
