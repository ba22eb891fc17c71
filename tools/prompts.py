"""Builds API prompts as Python expressions."""

from __future__ import annotations

import hashlib
import json
import uuid
from dataclasses import dataclass
from typing import Any

Prompt = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Link:
    """One output of a node. Indexing gives the node's other outputs."""

    class_type: str
    inputs: dict[str, Any]
    slot: int = 0

    def __getitem__(self, slot: int) -> Link:
        return Link(self.class_type, self.inputs, slot)


def node(class_type: str, **inputs: Any) -> Link:
    return Link(class_type, inputs)


def prompt_for(*outputs: Link) -> Prompt:
    """A node's id comes from its content, so equal nodes are one node."""
    prompt: Prompt = {}

    def add(link: Link) -> list[Any]:
        inputs = {name: add(value) if isinstance(value, Link) else value for name, value in link.inputs.items()}
        entry = {"class_type": link.class_type, "inputs": inputs}
        node_id = hashlib.sha256(json.dumps(entry).encode()).hexdigest()[:12]
        prompt[node_id] = entry
        return [node_id, link.slot]

    for output in outputs:
        add(output)
    return prompt


def fresh_prompt(*latents: Link) -> Prompt:
    """Saves the latents in order. A nonce keeps ComfyUI from reusing an earlier result."""
    prompt = prompt_for(*map(save_latent, latents))
    for index, entry in enumerate(list(prompt.values())):
        for name in entry["inputs"].keys() & {"latent_image", "samples", "pixels"}:
            inputs = {"value": entry["inputs"][name], "nonce": uuid.uuid4().hex}
            prompt[f"again-{index}"] = {"class_type": "Again", "inputs": inputs}
            entry["inputs"][name] = [f"again-{index}", 0]
        if entry["class_type"] == "SaveLatent":
            entry["inputs"]["filename_prefix"] = f"{index:03}"
    return prompt


def sampler(model: Link, positive: Link, negative: Link, latent: Link, **settings: Any) -> Link:
    defaults = {"seed": 1, "steps": 2, "cfg": 7.0, "sampler_name": "euler", "scheduler": "normal", "denoise": 1.0}
    return node(
        "KSampler", model=model, positive=positive, negative=negative, latent_image=latent, **defaults | settings
    )


def save_latent(samples: Link) -> Link:
    return node("SaveLatent", samples=samples, filename_prefix="latent")


def with_lora(model: Link, name: str, strength: float = 1.0) -> Link:
    return node("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=strength)


def with_freeu(model: Link, b1: float = 1.3, b2: float = 1.4) -> Link:
    return node("FreeU_V2", model=model, b1=b1, b2=b2, s1=0.9, s2=0.2)


def with_control(
    positive: Link, negative: Link, control_net: Link, image: Link, strength: float = 1.0, end: float = 1.0, **more: Any
) -> tuple[Link, Link]:
    inputs = {
        "control_net": control_net,
        "image": image,
        "strength": strength,
        "start_percent": 0.0,
        "end_percent": end,
    }
    applied = node("ControlNetApplyAdvanced", positive=positive, negative=negative, **inputs, **more)
    return applied[0], applied[1]
