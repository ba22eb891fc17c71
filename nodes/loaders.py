"""The stock loaders, with the speed-up applied to what they load."""

from __future__ import annotations

from typing import Any

import folder_paths
import nodes
from comfy_api.latest import io

from .base import SlipstreamNode


class SlipstreamCheckpointLoader(SlipstreamNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        name = io.Combo.Input("ckpt_name", options=folder_paths.get_filename_list("checkpoints"))
        outputs = [io.Model.Output(), io.Clip.Output(), io.Vae.Output()]
        return cls.schema_with_toggles(
            "Checkpoint Loader",
            "Loads a checkpoint, and speeds up its model and VAE.",
            [name],
            outputs,
            skips_steps=True,
        )

    @classmethod
    def execute(cls, ckpt_name: str, **toggles: Any) -> io.NodeOutput:
        model, clip, vae = nodes.CheckpointLoaderSimple().load_checkpoint(ckpt_name)
        exact = {name: value for name, value in toggles.items() if name in ("enabled", "engine", "first_run")}
        return io.NodeOutput(cls.apply("model", model, **toggles), clip, cls.apply("vae", vae, **exact))


class SlipstreamControlNetLoader(SlipstreamNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        name = io.Combo.Input("control_net_name", options=folder_paths.get_filename_list("controlnet"))
        return cls.schema_with_toggles(
            "ControlNet Loader", "Loads a ControlNet and speeds it up.", [name], [io.ControlNet.Output()]
        )

    @classmethod
    def execute(cls, control_net_name: str, **toggles: Any) -> io.NodeOutput:
        (control_net,) = nodes.ControlNetLoader().load_controlnet(control_net_name)
        return io.NodeOutput(cls.apply("controlnet", control_net, **toggles))
