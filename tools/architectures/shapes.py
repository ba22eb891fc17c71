"""Transformers that make 3D shapes."""

# ruff: noqa: C408

from __future__ import annotations

from .entry import TEXT, Architecture

ENTRIES = {
    "hunyuan3d": Architecture(
        "ldm.hunyuan3d.model:Hunyuan3Dv2",
        dict(context_in_dim=TEXT, hidden_size=128, num_heads=2, depth=2, depth_single_blocks=2),
        lambda i: i.denoise(i.sequence(64)),
    ),
    "hunyuan3d21": Architecture(
        "ldm.hunyuan3dv2_1.hunyuandit:HunYuanDiTPlain",
        dict(hidden_size=256, context_dim=TEXT, depth=5, num_heads=2, num_moe_layers=2, num_experts=3),
        lambda i: i.denoise(i.sequence(64)),
    ),
    "triposplat": Architecture(
        "ldm.triposplat.model:LatentSeqMMFlowModel",
        dict(q_token_length=64, model_channels=128, cond_channels=TEXT, num_blocks=2),
        lambda i: i.denoise([i.each(64, 16), i.each(1, 5)]),
    ),
}
