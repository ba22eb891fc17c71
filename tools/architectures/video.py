"""Video transformers."""

# ruff: noqa: C408

from __future__ import annotations

import torch

from .entry import TEXT, Architecture, Arguments, Inputs
from .image import STREAMS
from .patches import after_cross_attention

_WAN = dict(dim=256, ffn_dim=1024, text_dim=TEXT, num_heads=2, num_layers=2)
_HUNYUAN = dict(
    STREAMS, patch_size=[1, 2, 2], guidance_embed=True, byt5=False, meanflow=False, use_cond_type_embedding=False,
    vision_in_dim=None, meanflow_sum=False,
)  # fmt: skip
_COSMOS = dict(
    max_img_h=64, max_img_w=64, max_frames=16, in_channels=16, out_channels=16, patch_spatial=2, patch_temporal=1,
    model_channels=256, num_blocks=2, num_heads=2, crossattn_emb_channels=TEXT, pos_emb_cls="rope3d",
    use_adaln_lora=True, adaln_lora_dim=32,
)  # fmt: skip
_LTX = dict(num_attention_heads=2, caption_channels=TEXT, num_layers=2)


def _plain(i: Inputs) -> Arguments:
    return i.denoise(i.video(16))


def _minimax(i: Inputs) -> Arguments:
    i.batch = 1  # The model takes no other.
    return i.denoise([i.video(24), i.each(32, 2, i.height)])


def _seedvr(i: Inputs) -> Arguments:
    return i.denoise(i.video(16), condition=i.video(17), transformer_options={"cond_or_uncond": [0]})


ENTRIES = {
    "wan_t2v": Architecture("ldm.wan.model:WanModel", _WAN, _plain, is_named=True, patch=after_cross_attention),
    "wan_i2v": Architecture(
        "ldm.wan.model:WanModel",
        dict(_WAN, model_type="i2v", in_dim=36),
        lambda i: i.denoise(i.video(36), clip_fea=i.each(257, 1280)),
        is_named=True,
        patch=after_cross_attention,
    ),
    "wan_ti2v": Architecture(
        "ldm.wan.model:WanModel",
        _WAN,
        lambda i: ((i.video(16), i.each(i.frames).sigmoid(), i.text()), {"transformer_options": {}}),
    ),
    "wan_vace": Architecture(
        "ldm.wan.model:VaceWanModel",
        dict(_WAN, vace_layers=2, vace_in_dim=16),
        lambda i: i.denoise(i.video(16), vace_context=i.video(16)[:, None], vace_strength=[1.0]),
    ),
    "wan_camera": Architecture(
        "ldm.wan.model:CameraWanModel",
        dict(_WAN, in_dim_control_adapter=2),
        lambda i: i.denoise(i.video(16), camera_conditions=i.video(2, 4)),
    ),
    "wan_s2v": Architecture(
        "ldm.wan.model:WanModel_S2V",
        dict(_WAN, audio_dim=TEXT, audio_inject_layers=[0, 1]),
        lambda i: i.denoise(i.video(16), audio_embed=i.each(25, TEXT, 4 * i.frames)),
    ),
    "wan_humo": Architecture(
        "ldm.wan.model:HumoWanModel", _WAN, lambda i: i.denoise(i.video(16), audio_embed=i.each(i.frames, 8, 5, 1280))
    ),
    "wan_animate": Architecture(
        "ldm.wan.model_animate:AnimateWanModel",
        dict(_WAN, num_layers=5),
        lambda i: i.denoise(i.video(16), pose_latents=i.video(16, frames=i.frames - 1)),
        unused=("motion_encoder", "face_encoder"),
    ),
    "wan_scail": Architecture(
        "ldm.wan.model:SCAILWanModel", _WAN, lambda i: i.denoise(i.video(20), pose_latents=i.video(20, 0.25))
    ),
    "wan_dancer": Architecture(
        "ldm.wan.model_wandancer:WanDancerModel", dict(_WAN, audio_inject_layers=[0, 1]), _plain
    ),
    "wan_causal": Architecture("ldm.wan.ar_model:CausalWanModel", _WAN, _plain),
    "hunyuan_video": Architecture(
        "ldm.hunyuan_video.model:HunyuanVideo",
        _HUNYUAN,
        lambda i: i.denoise(i.video(16), y=i.each(TEXT), guidance=i.time(), attention_mask=i.mask()[:1]),
    ),
    "hunyuan_video_i2v": Architecture(
        "ldm.hunyuan_video.model:HunyuanVideo",
        _HUNYUAN,
        lambda i: i.denoise(i.video(16), y=i.each(TEXT), guiding_frame_index=torch.zeros(i.batch)),
    ),
    "ltxv": Architecture(
        "ldm.lightricks.model:LTXVModel",
        dict(_LTX, cross_attention_dim=128),
        lambda i: i.denoise(i.video(128, 0.25), attention_mask=i.mask()),
    ),
    "ltxav": Architecture(
        "ldm.lightricks.av_model:LTXAVModel",
        dict(
            _LTX,
            cross_attention_dim=256,
            audio_cross_attention_dim=128,
            audio_num_attention_heads=2,
            connector_num_attention_heads=1,
        ),
        lambda i: (
            (([i.video(128, 0.25), i.each(8, i.height, 16)]), (i.time(), i.time()), i.text(2 * TEXT)),
            {"transformer_options": {}},
        ),
    ),
    # The host insists on its real MLP width.
    "mochi": Architecture(
        "ldm.genmo.joint_model.asymm_models_joint:AsymmDiTJoint",
        dict(
            in_channels=12,
            hidden_size_x=128,
            hidden_size_y=64,
            depth=3,
            num_heads=1,
            mlp_ratio_x=96.0,
            learn_sigma=False,
            use_t5=True,
            t5_feat_dim=TEXT,
            qk_norm=True,
            qkv_bias=False,
            posenc_preserve_area=True,
        ),
        lambda i: i.denoise(i.video(12), attention_mask=i.mask(), num_tokens=i.tokens),
    ),
    "cosmos": Architecture(
        "ldm.cosmos.model:GeneralDIT",
        dict(
            _COSMOS,
            block_x_format="THWBD",
            affline_emb_norm=True,
            extra_per_block_abs_pos_emb=True,
            extra_per_block_abs_pos_emb_type="learnable",
        ),
        _plain,
    ),
    "cosmos_predict2": Architecture("ldm.cosmos.predict2:MiniTrainDIT", _COSMOS, _plain),
    "anima": Architecture(
        "ldm.anima.model:Anima", _COSMOS, lambda i: i.denoise(i.video(16, 1, frames=1)), unused=("llm_adapter",)
    ),
    "kandinsky5": Architecture(
        "ldm.kandinsky5.model:Kandinsky5",
        dict(
            in_text_dim=TEXT,
            in_text_dim2=TEXT,
            time_dim=64,
            model_dim=128,
            ff_dim=512,
            visual_embed_dim=64,
            num_visual_blocks=2,
        ),
        lambda i: i.denoise(i.video(16), y=i.each(TEXT)),
    ),
    "cogvideox": Architecture(
        "ldm.cogvideo.model:CogVideoXTransformer3DModel",
        dict(
            num_attention_heads=2,
            time_embed_dim=64,
            text_embed_dim=TEXT,
            num_layers=2,
            use_rotary_positional_embeddings=True,
        ),
        _plain,
    ),
    "minimax_h3": Architecture(
        "ldm.minimax.model:MiniMaxH3Model",
        dict(
            hidden_size=256,
            num_layers=2,
            num_attention_heads=2,
            ffn_hidden_size=768,
            text_dim=TEXT,
            time_embed_hidden_size=256,
            time_embed_dim=128,
        ),
        _minimax,
    ),
    "seedvr2": Architecture(
        "ldm.seedvr.model:NaDiT",
        dict(norm_eps=1e-5, num_layers=4, mm_layers=2, mlp_type="swiglu", vid_dim=256, txt_in_dim=TEXT, heads=2),
        _seedvr,
    ),
}
