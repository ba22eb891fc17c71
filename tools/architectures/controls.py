"""ControlNets and adapters."""

# ruff: noqa: C408

from __future__ import annotations

from .entry import TEXT, Architecture, given
from .image import FLUX, QWEN, SD3
from .unets import SD15, SDXL

ENTRIES = {
    "controlnet_sd15": Architecture(
        "cldm.cldm:ControlNet",
        dict(SD15, hint_channels=3),
        lambda i: given(i.image(4, 0.5), i.image(3, 4), i.time(), i.text()),
        is_named=True,
    ),
    # Its mixer of hints is 320 wide, whatever the model's width.
    "controlnet_sdxl_union": Architecture(
        "cldm.cldm:ControlNet",
        dict(
            SDXL,
            hint_channels=3,
            union_controlnet_num_control_type=8,
            model_channels=320,
            channel_mult=[1, 1, 1],
            transformer_depth=[0, 2, 2],
            transformer_depth_middle=2,
        ),
        lambda i: given(i.image(4, 0.5), i.image(3, 4), i.time(), i.text(), i.each(TEXT), control_type=[1]),
        is_named=True,
    ),
    "controlnet_sd3": Architecture(
        "cldm.mmdit:ControlNet",
        dict(SD3, num_blocks=2),
        lambda i: given(i.image(16), i.time(), i.each(TEXT), i.text(), i.image(16)),
        is_named=True,
    ),
    "controlnet_flux": Architecture(
        "ldm.flux.controlnet:ControlNetFlux",
        dict(FLUX, latent_input=True),
        lambda i: i.denoise(i.image(16), y=i.each(TEXT), guidance=i.time(), hint=i.image(16)),
        is_named=True,
    ),
    "controlnet_qwen": Architecture(
        "ldm.qwen_image.controlnet:QwenImageControlNetModel",
        QWEN,
        lambda i: i.denoise(i.video(16, 1, frames=1), hint=i.video(16, 1, frames=1)),
        is_named=True,
    ),
    "t2i_adapter": Architecture(
        "t2i_adapter.adapter:Adapter",
        dict(channels=[32, 64, 128, 128], nums_rb=2, ksize=1, sk=True, use_conv=False, xl=False),
        lambda i: given(i.image(1, 8)),
        is_named=True,
    ),
}
