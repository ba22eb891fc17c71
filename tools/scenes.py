"""The parts that test and benchmark workflows are made of, on generated models."""

from __future__ import annotations

import random
from typing import Any

from . import models, pictures
from .prompts import Link, node, sampler, with_control

# By family: the text's width, its pooled width, and the latent's channels.
_FAMILIES = {"sd15": (768, 768, 4), "sdxl": (2048, 1280, 4), "flux": (4096, 768, 16), "wan": (4096, 768, 16)}


class Speed:
    """Puts Slipstream's nodes into a workflow. Without toggles it leaves the workflow stock."""

    def __init__(self, **toggles: Any) -> None:
        self.toggles = toggles

    def __call__(self, model: Link) -> Link:
        return node("SlipstreamModel", model=model, **self.toggles) if self.toggles else model

    def control(self, control_net: Link) -> Link:
        return node("SlipstreamControlNet", control_net=control_net, **self.toggles) if self.toggles else control_net

    def vae(self, vae: Link) -> Link:
        return node("SlipstreamVAE", vae=vae, **self.toggles) if self.toggles else vae


def load(network: str = "sd15-small", seed: int = 0, variant: str = "bare") -> Link:
    return node("CheckpointLoaderSimple", ckpt_name=models.checkpoint(network, seed, variant))


def texts(family: str = "sd15", length: int = 77) -> tuple[Link, Link]:
    width, pooled, _ = _FAMILIES[family]
    positive, negative = (node("SeededText", seed=seed, length=length, width=width, pooled=pooled) for seed in (10, 20))
    return positive, negative


def controlled(
    control_net: Link, conditions: tuple[Link, Link] | None = None, hint: int = 0, **settings: Any
) -> tuple[Link, Link]:
    return with_control(*(conditions or texts()), control_net, node("SeededImage", seed=hint), **settings)


def sample(
    model: Link,
    conditions: tuple[Link, Link] | None = None,
    family: str = "sd15",
    size: tuple[int, int] = (128, 128),
    batch: int = 1,
    frames: int = 2,
    **settings: Any,
) -> Link:
    """`size` is width and height in pixels; `frames` counts latent frames, for video."""
    shape = [batch, _FAMILIES[family][2], *([frames] if family == "wan" else []), size[1] // 8, size[0] // 8]
    latent = node("SeededLatent", seed=0, shape=" ".join(map(str, shape)))
    return sampler(model, *(conditions or texts(family)), latent, **settings)


def draw(model: Link, seed: int = 1, batch: int = 1, **settings: Any) -> Link:
    """With one of the trained models, which `trained` loads. The seed also picks the captions."""
    chance = random.Random(seed)
    captions = "\n".join(pictures.caption(chance) for _ in range(batch))
    conditions = node("TrainedText", text=captions), node("TrainedText", text="")
    settings = {"steps": 30, "cfg": 3.0, "scheduler": "simple", **settings}
    return sampler(model, *conditions, node("EmptyPixels", batch=batch), seed=seed, **settings)


def trained(kind: str) -> Link:
    return node("LoadTrained", kind=kind)
