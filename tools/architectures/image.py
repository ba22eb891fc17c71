"""Image transformers."""

# ruff: noqa: C408

from __future__ import annotations

from typing import Any

import torch

from . import patches
from .entry import TEXT, Architecture, Arguments, Inputs

SD3 = dict(
    input_size=None, in_channels=16, depth=4, adm_in_channels=TEXT, pos_embed_max_size=32, num_patches=32 * 32,
    context_embedder_config={"target": "torch.nn.Linear", "params": {"in_features": TEXT, "out_features": 256}},
)  # fmt: skip
STREAMS = dict(
    in_channels=16, out_channels=16, vec_in_dim=TEXT, context_in_dim=TEXT, hidden_size=256, mlp_ratio=4.0, num_heads=2,
    depth=2, depth_single_blocks=2, axes_dim=[16, 56, 56], theta=10000, patch_size=2, qkv_bias=True,
)  # fmt: skip
FLUX = dict(STREAMS, guidance_embed=True, txt_ids_dims=[])
QWEN = dict(num_layers=2, num_attention_heads=2, joint_attention_dim=TEXT)
_FLUX2 = dict(
    FLUX, patch_size=1, vec_in_dim=None, axes_dim=[32] * 4, mlp_ratio=3.0, global_modulation=True, mlp_silu_act=True,
    qkv_bias=False, ops_bias=False, txt_ids_dims=[3], default_ref_method="index",
)  # fmt: skip
_CHROMA = dict(
    STREAMS, in_channels=64, out_channels=64, in_dim=64, out_dim=256, hidden_dim=64, n_layers=2, txt_ids_dims=[]
)
_RADIANCE = dict(
    _CHROMA, in_channels=3, out_channels=3, patch_size=4, nerf_hidden_size=16, nerf_mlp_ratio=2, nerf_depth=2,
    nerf_max_freqs=4, nerf_tile_size=512, nerf_final_head_type="conv", nerf_embedder_dtype=torch.float32, use_x0=False,
    use_sequential_txt_ids=False,
)  # fmt: skip
_NEXT = dict(in_channels=16, n_layers=2, cap_feat_dim=TEXT, qk_norm=True)
_Z_IMAGE = dict(
    _NEXT, dim=256, n_heads=2, axes_dims=[32, 48, 48], ffn_dim_multiplier=8 / 3, z_image_modulation=True,
    pad_tokens_multiple=32,
)  # fmt: skip
_OMNIGEN = dict(hidden_size=240, num_attention_heads=2, num_kv_heads=1, axes_dim_rope=(40, 40, 40))
_PIXEL_DIT = dict(
    num_groups=2, hidden_size=128, pixel_attn_hidden_size=144, pixel_num_groups=2, patch_depth=2, txt_embed_dim=TEXT
)


def _counted(i: Inputs) -> Arguments:
    return i.denoise(i.image(16), num_tokens=i.tokens)


def _hunyuan_dit(i: Inputs) -> Arguments:
    i.tokens = 8  # Its prompts are padded to a fixed length.
    masks: dict[str, Any] = dict(text_embedding_mask=i.mask(), text_embedding_mask_t5=i.mask())
    return i.denoise(i.image(4), encoder_hidden_states_t5=i.text(), **masks)


def _hidream_o1(i: Inputs) -> Arguments:
    length = i.tokens + i.height * i.width // 16
    positions = torch.arange(length).repeat(1, 3, 1)
    is_image = (torch.arange(length) >= i.tokens).repeat(i.batch, 1)
    return i.denoise(
        i.image(3, 8), input_ids=i.ids(), position_ids=positions, vinput_mask=is_image, ar_len=i.tokens - 1
    )


ENTRIES = {
    "sd3": Architecture(
        "ldm.modules.diffusionmodules.mmdit:OpenAISignatureMMDITWrapper",
        SD3,
        lambda i: i.denoise(i.image(16), y=i.each(TEXT)),
        is_named=True,
        patch=patches.replaced_blocks,
    ),
    "flux": Architecture(
        "ldm.flux.model:Flux",
        FLUX,
        lambda i: i.denoise(i.image(16), y=i.each(TEXT), guidance=i.time()),
        is_named=True,
        patch=patches.before_attention,
    ),
    "qwen_image": Architecture(
        "ldm.qwen_image.model:QwenImageTransformer2DModel",
        QWEN,
        lambda i: i.denoise(i.video(16, 1, frames=1)),
        is_named=True,
        patch=patches.before_attention,
    ),
    "z_image": Architecture("ldm.lumina.model:NextDiT", _Z_IMAGE, _counted, is_named=True, patch=patches.after_blocks),
    "sd35_medium": Architecture(
        "ldm.modules.diffusionmodules.mmdit:OpenAISignatureMMDITWrapper",
        dict(SD3, qk_norm="rms", x_block_self_attn_layers=[0, 1]),
        lambda i: i.denoise(i.image(16), y=i.each(TEXT)),
    ),
    "qwen_image_edit": Architecture(
        "ldm.qwen_image.model:QwenImageTransformer2DModel",
        dict(QWEN, default_ref_method="index_timestep_zero"),
        lambda i: i.denoise(i.video(16, frames=1), ref_latents=[i.video(16, frames=1)]),
    ),
    "flux2": Architecture("ldm.flux.model:Flux", _FLUX2, lambda i: i.denoise(i.image(16, 0.5), guidance=i.time())),
    "chroma": Architecture("ldm.chroma.model:Chroma", _CHROMA, lambda i: i.denoise(i.image(16), guidance=i.time())),
    "chroma_radiance": Architecture(
        "ldm.chroma_radiance.model:ChromaRadiance", _RADIANCE, lambda i: i.denoise(i.image(3), guidance=i.time())
    ),
    "lumina2": Architecture(
        "ldm.lumina.model:NextDiT", dict(_NEXT, dim=192, n_heads=2, n_kv_heads=1, axes_dims=[32] * 3), _counted
    ),
    "z_image_pixel": Architecture(
        "ldm.lumina.model:NextDiTPixelSpace",
        dict(
            _Z_IMAGE,
            in_channels=3,
            patch_size=4,
            decoder_hidden_size=64,
            decoder_num_res_blocks=2,
            decoder_in_channels=48,
        ),
        lambda i: i.denoise(i.image(3, 2), num_tokens=i.tokens),
    ),
    "auraflow": Architecture(
        "ldm.aura.mmdit:MMDiT",
        dict(dim=256, n_layers=4, n_double_layers=2, n_heads=1, global_conddim=256, cond_seq_dim=TEXT),
        lambda i: i.denoise(i.image(4)),
    ),
    "pixart": Architecture(
        "ldm.pixart.pixartms:PixArtMS",
        dict(hidden_size=144, depth=2, num_heads=2, caption_channels=TEXT, micro_condition=False, pe_interpolation=1),
        lambda i: i.denoise(i.image(4, 2)),
    ),
    "hunyuan_dit": Architecture(
        "ldm.hydit.models:HunYuanDiT",
        dict(
            hidden_size=176,
            depth=6,
            num_heads=2,
            text_states_dim=TEXT,
            text_states_dim_t5=TEXT,
            text_len=8,
            text_len_t5=8,
        ),
        _hunyuan_dit,
    ),
    "hidream": Architecture(
        "ldm.hidream.model:HiDreamImageTransformer2DModel",
        dict(
            patch_size=2,
            in_channels=16,
            num_layers=2,
            num_single_layers=2,
            num_attention_heads=1,
            caption_channels=[TEXT, TEXT],
            text_emb_dim=TEXT,
            axes_dims_rope=[64, 32, 32],
            llama_layers=[0, 1, 2, 3],
        ),
        lambda i: i.denoise(i.image(16), y=i.each(TEXT), encoder_hidden_states_llama3=i.each(4, i.tokens, TEXT)),
    ),
    "hidream_o1": Architecture(
        "ldm.hidream_o1.model:HiDreamO1Transformer",
        dict(
            text_config_overrides=dict(
                vocab_size=32,
                hidden_size=256,
                intermediate_size=768,
                num_hidden_layers=2,
                num_attention_heads=2,
                num_key_value_heads=1,
            ),
            vision_config_overrides=dict(
                hidden_size=64, intermediate_size=64, depth=1, num_heads=1, out_hidden_size=256
            ),
        ),
        _hidream_o1,
    ),
    "omnigen2": Architecture(
        "ldm.omnigen.omnigen2:OmniGen2Transformer2DModel", dict(_OMNIGEN, num_layers=2, text_feat_dim=TEXT), _counted
    ),
    "boogu": Architecture(
        "ldm.boogu.model:BooguTransformer2DModel",
        dict(_OMNIGEN, num_layers=2, num_double_stream_layers=2, instruction_feat_dim=TEXT),
        _counted,
    ),
    "ernie": Architecture(
        "ldm.ernie.model:ErnieImageModel",
        dict(hidden_size=256, num_attention_heads=2, num_layers=2, ffn_hidden_size=768, text_in_dim=TEXT),
        lambda i: i.denoise(i.image(128, 0.5)),
    ),
    "ideogram4": Architecture(
        "ldm.ideogram4.model:Ideogram4Transformer2DModel",
        dict(num_layers=2, num_attention_heads=1, intermediate_size=768, adaln_dim=64, llm_features_dim=TEXT),
        lambda i: i.denoise(i.image(128, 0.5)),
    ),
    "joyimage": Architecture(
        "ldm.joyimage.model:JoyImageTransformer3DModel",
        dict(hidden_size=256, num_attention_heads=2, text_dim=TEXT, num_layers=2),
        lambda i: i.denoise(i.video(16, 1, frames=1)),
    ),
    "krea2": Architecture(
        "ldm.krea2.model:SingleStreamDiT",
        dict(features=256, txtdim=128, heads=2, kvheads=1, layers=2, txtlayers=2, txtheads=1, txtkvheads=1),
        lambda i: i.denoise(i.image(16), 256),
    ),
    "lens": Architecture(
        "ldm.lens.model:LensTransformer2DModel",
        dict(num_layers=2, num_attention_heads=2, enc_hidden_dim=TEXT),
        lambda i: i.denoise(i.image(128, 0.5), 4 * TEXT),
    ),
    "mage_flow": Architecture(
        "ldm.mage_flow.model:MageFlowTransformer2DModel", QWEN, lambda i: i.denoise(i.image(128, 0.5))
    ),
    "pixel_dit": Architecture(
        "ldm.pixeldit.model:PixDiT_T2I", dict(_PIXEL_DIT, patch_size=4), lambda i: i.denoise(i.image(3, 2))
    ),
    "pid": Architecture(
        "ldm.pixeldit.pid:PidNet",
        dict(_PIXEL_DIT, lq_hidden_dim=32, lq_num_res_blocks=2),
        lambda i: i.denoise(i.image(3, 4), lq_latent=i.image(16, 1 / 8), degrade_sigma=i.time()),
    ),
}
