"""UNets, with fewer and narrower levels than the real ones."""

# ruff: noqa: C408

from __future__ import annotations

from typing import Any

from .entry import TEXT, Architecture, Arguments, Inputs, given
from .patches import replaced_cross_attention

_UNET = "ldm.modules.diffusionmodules.openaimodel:UNetModel"


def _levels(channels: int, multipliers: list[int], depths: list[int], middle: int, **rest: Any) -> dict[str, Any]:
    return dict(
        image_size=32, in_channels=4, out_channels=4, model_channels=channels, channel_mult=multipliers,
        num_res_blocks=[1] * len(depths), use_spatial_transformer=True, legacy=False, context_dim=TEXT,
        transformer_depth=depths, transformer_depth_middle=middle,
        transformer_depth_output=[depth for depth in depths for _ in range(2)], **rest,
    )  # fmt: skip


_LINEAR = dict(num_head_channels=64, use_linear_in_transformer=True)
_POOLED = dict(num_classes="sequential", adm_in_channels=TEXT)
SD15 = _levels(64, [1, 2, 2], [1, 1, 0], 1, num_heads=2)
SDXL = _levels(64, [1, 2, 4], [0, 2, 3], 3, **_LINEAR, **_POOLED)
_SVD = _levels(
    64, [1, 2, 2], [1, 1, 0], 1, **_LINEAR, **_POOLED, use_temporal_resblock=True, use_temporal_attention=True,
    extra_ff_mix_layer=True, use_spatial_context=True, merge_strategy="learned_with_images",
    video_kernel_size=[3, 1, 1],
)  # fmt: skip
_CASCADE = dict(c_cond=128, c_hidden=[128, 128], nhead=[2, 2], blocks=[[2, 2], [2, 2]], block_repeat=[[1, 1], [2, 2]])


def _frames(i: Inputs) -> Arguments:
    i.batch *= i.frames
    i.tokens = 1  # An image's embedding takes the place of the prompt.
    return i.denoise(i.image(4, 0.5), y=i.each(TEXT), num_video_frames=i.frames)


def _unet(config: dict[str, Any], inputs: Any) -> Architecture:
    return Architecture(_UNET, config, inputs, is_named=True, patch=replaced_cross_attention)


ENTRIES = {
    "sd15": _unet(SD15, lambda i: i.denoise(i.image(4))),
    "sd2": _unet(_levels(64, [1, 2, 2], [1, 1, 0], 1, **_LINEAR), lambda i: i.denoise(i.image(4))),
    "sdxl": _unet(SDXL, lambda i: i.denoise(i.image(4), y=i.each(TEXT))),
    "svd": _unet(_SVD, _frames),
    "cascade_b": Architecture(
        "ldm.cascade.stage_b:StageB",
        dict(_CASCADE, level_config=["CT", "CTA"], c_clip=TEXT),
        lambda i: given(i.image(4), i.time(), i.image(16, 0.25), i.each(1, TEXT), transformer_options={}),
    ),
    "cascade_c": Architecture(
        "ldm.cascade.stage_c:StageC",
        dict(_CASCADE, c_clip_text=TEXT, c_clip_text_pooled=TEXT, c_clip_img=TEXT),
        lambda i: given(i.image(16, 0.5), i.time(), i.text(), i.each(1, TEXT), i.each(1, TEXT), transformer_options={}),
    ),
}
