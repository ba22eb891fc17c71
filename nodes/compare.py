"""A sampler that shows what the toggles gain and cost on the user's own model."""

from __future__ import annotations

from typing import Any

import comfy.samplers
import torch
from comfy_api.latest import io, ui

from ..modules.host.compare import compare
from .base import SlipstreamNode

_SAMPLING = ("positive", "negative", "latent_image", "seed", "steps", "cfg", "sampler_name", "scheduler", "denoise")


class SlipstreamCompare(SlipstreamNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Model.Input("model"),
            io.Conditioning.Input("positive"),
            io.Conditioning.Input("negative"),
            io.Latent.Input("latent_image"),
            io.Vae.Input("vae"),
            io.Int.Input("seed", default=0, min=0, max=2**64 - 1, control_after_generate=True),
            io.Int.Input("steps", default=20, min=1, max=10000),
            io.Float.Input("cfg", default=7.0, min=0.0, max=100.0, step=0.1),
            io.Combo.Input("sampler_name", options=comfy.samplers.KSampler.SAMPLERS),
            io.Combo.Input("scheduler", options=comfy.samplers.KSampler.SCHEDULERS),
            io.Float.Input("denoise", default=1.0, min=0.0, max=1.0, step=0.01),
        ]
        outputs = [io.Image.Output(name) for name in ("stock", "slipstream", "difference")]
        description = "Samples as stock and with these toggles. Shows both times, PSNR, SSIM and a difference image."
        return cls.schema_with_toggles(
            "Compare",
            description,
            inputs,
            [*outputs, io.String.Output("report")],
            skips_steps=True,
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Any, vae: Any, **given: Any) -> io.NodeOutput:
        sampling = {name: given.pop(name) for name in _SAMPLING}
        found = compare(model, cls.apply("model", model, **given), vae, cls.hidden.unique_id, **sampling)
        side_by_side = ui.PreviewImage(torch.cat([found.stock, found.ours, found.difference], 2), cls=cls)
        shown = {**side_by_side.as_dict(), "text": [found.report]}
        return io.NodeOutput(found.stock, found.ours, found.difference, found.report, ui=shown)
