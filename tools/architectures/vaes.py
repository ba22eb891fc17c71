"""VAEs."""

# ruff: noqa: C408

from __future__ import annotations

from .entry import Architecture, given

_LEVELS = dict(
    double_z=True, z_channels=4, resolution=256, in_channels=3, out_ch=3, ch=32, ch_mult=[1, 2, 4], num_res_blocks=2,
    attn_resolutions=[],
)  # fmt: skip
_SD = "ldm.models.autoencoder:AutoencoderKL", dict(embed_dim=4, ddconfig=_LEVELS)
_WAN = "ldm.wan.vae:WanVAE", dict(dim=16, z_dim=16, temperal_downsample=[False, True, True])

ENTRIES = {
    "sd_vae_encode": Architecture(*_SD, lambda i: given(i.image(3)), "encode", is_named=True),
    "sd_vae_decode": Architecture(*_SD, lambda i: given(i.image(4, 0.25)), "decode", is_named=True),
    "svd_vae_decode": Architecture(
        "ldm.modules.temporal_ae:VideoDecoder",
        dict(_LEVELS, video_kernel_size=[3, 1, 1]),
        lambda i: given(i.noise(i.frames, 4, i.height // 4, i.width // 4)),
        is_named=True,
    ),
    "wan_vae_encode": Architecture(*_WAN, lambda i: given(i.video(3, 1, frames=4 * i.frames - 7)), "encode"),
    "wan_vae_decode": Architecture(*_WAN, lambda i: given(i.video(16, 1 / 8, frames=i.frames - 1)), "decode"),
    # One frame, as for Qwen-Image, goes without the cache of earlier frames.
    "wan_vae_decode_image": Architecture(*_WAN, lambda i: given(i.video(16, 1 / 8, frames=1)), "decode", is_named=True),
}
