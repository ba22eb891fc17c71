"""The stock loaders, with the speed-up applied to what they load."""

from __future__ import annotations

from typing import Any

import folder_paths
import nodes
from comfy_api.latest import io

from ..modules.host.controlnet import speed_up_control_net
from ..modules.host.model import speed_up_model
from ..modules.host.vae import speed_up_vae
from .base import SlipstreamNode


class SlipstreamCheckpointLoader(SlipstreamNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        name = io.Combo.Input("ckpt_name", options=folder_paths.get_filename_list("checkpoints"))
        outputs = [io.Model.Output(), io.Clip.Output(), io.Vae.Output()]
        return cls.schema_with_toggles(
            "Checkpoint Loader", "Loads a checkpoint, and speeds up its model and VAE.", [name], outputs
        )

    @classmethod
    def execute(cls, ckpt_name: str, **toggles: Any) -> io.NodeOutput:
        model, clip, vae = nodes.CheckpointLoaderSimple().load_checkpoint(ckpt_name)
        return io.NodeOutput(cls.apply(speed_up_model, model, **toggles), clip, cls.apply(speed_up_vae, vae, **toggles))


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
        return io.NodeOutput(cls.apply(speed_up_control_net, control_net, **toggles))
