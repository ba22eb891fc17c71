"""Audio transformers."""

# ruff: noqa: C408

from __future__ import annotations

from .entry import TEXT, Architecture

ENTRIES = {
    "stable_audio": Architecture(
        "ldm.audio.dit:AudioDiffusionTransformer",
        dict(embed_dim=256, cond_token_dim=128, global_cond_dim=TEXT, depth=2, num_heads=4),
        lambda i: i.denoise(i.sequence(64), 128, global_embed=i.each(TEXT)),
    ),
    "ace_step": Architecture(
        "ldm.ace.model:ACEStepTransformer2DModel",
        dict(
            num_layers=2,
            attention_head_dim=128,
            num_attention_heads=2,
            max_position=512,
            speaker_embedding_dim=TEXT,
            text_embedding_dim=TEXT,
            ssl_encoder_depths=[],
            ssl_names=[],
            ssl_latent_dims=[],
            lyric_encoder_vocab_size=32,
        ),
        lambda i: i.denoise(i.each(8, 16, 4 * i.height), speaker_embeds=i.each(TEXT), lyric_token_idx=i.ids()),
    ),
    "ace_step15": Architecture(
        "ldm.ace.ace_step15:AceStepConditionGenerationModel",
        dict(
            hidden_size=256,
            text_hidden_dim=TEXT,
            num_dit_layers=2,
            num_lyric_layers=2,
            num_timbre_layers=2,
            num_heads=2,
            num_kv_heads=1,
            intermediate_size=768,
            fsq_dim=256,
            encoder_hidden_size=256,
            encoder_intermediate_size=768,
            encoder_num_heads=2,
        ),
        lambda i: i.denoise(i.sequence(64), lyric_embed=i.text(), refer_audio=i.sequence(64), is_covers=False),
    ),
}
