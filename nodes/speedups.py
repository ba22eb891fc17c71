"""Nodes that speed up something already loaded."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from .base import SlipstreamNode


class SlipstreamModel(SlipstreamNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        description = "Samples faster, with the same picture. LoRAs and patches may go before or after it."
        return cls.schema_with_toggles(
            "Model", description, [io.Model.Input("model")], [io.Model.Output()], skips_steps=True
        )

    @classmethod
    def execute(cls, model: Any, **toggles: Any) -> io.NodeOutput:
        return io.NodeOutput(cls.apply("model", model, **toggles))


class SlipstreamControlNet(SlipstreamNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        description = "Speeds up a ControlNet, Control-LoRA or T2I adapter."
        return cls.schema_with_toggles(
            "ControlNet", description, [io.ControlNet.Input("control_net")], [io.ControlNet.Output()]
        )

    @classmethod
    def execute(cls, control_net: Any, **toggles: Any) -> io.NodeOutput:
        return io.NodeOutput(cls.apply("controlnet", control_net, **toggles))


class SlipstreamVAE(SlipstreamNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        description = "Speeds up encoding and decoding, tiled or whole."
        return cls.schema_with_toggles("VAE", description, [io.Vae.Input("vae")], [io.Vae.Output()])

    @classmethod
    def execute(cls, vae: Any, **toggles: Any) -> io.NodeOutput:
        return io.NodeOutput(cls.apply("vae", vae, **toggles))
