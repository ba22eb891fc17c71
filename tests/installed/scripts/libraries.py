import importlib
import sys

import torch

engine, our_place = sys.argv[1:]
libraries = ["diffusers", "transformers", "accelerate"]
for name in ["comfyui_slipstream", *libraries] if our_place == "first" else [*libraries, "comfyui_slipstream"]:
    importlib.import_module(name)
diffusers, transformers, slipstream = (
    sys.modules[name] for name in ("diffusers", "transformers", "comfyui_slipstream")
)
status = importlib.import_module("comfyui_slipstream.modules.runtime.status")

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
clip = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes)).eval()
unet = diffusers.UNet2DConditionModel(
    block_out_channels=[32],
    down_block_types=["CrossAttnDownBlock2D"],
    up_block_types=["CrossAttnUpBlock2D"],
    layers_per_block=1,
    cross_attention_dim=32,
).eval()
with torch.no_grad():
    for model, arguments in [
        (clip, [torch.randint(1000, (2, 9))]),
        (unet, [torch.randn(2, 4, 8, 8), 5, torch.randn(2, 9, 32)]),
    ]:
        before = status.snapshot()["calls"]
        result = slipstream.compile_module(model, engine)(*arguments)
        after = status.snapshot()["calls"]
        torch.testing.assert_close(result[0], model(*arguments)[0], atol=1e-4, rtol=1e-4)
        assert after[engine] > before[engine] and after["eager"] == before["eager"], status.snapshot()

assert sys.modules["torch"] is torch
assert not torch.amp.GradScaler(enabled=False).is_enabled()
assert not torch.distributed.is_initialized() and not torch.ones(1).is_sparse
print("finished")
