import sys

import torch
import transformers

from comfyui_slipstream import compile_module
from comfyui_slipstream.modules.runtime import status

torch.manual_seed(0)
sizes = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
config = transformers.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=2.0)
model = transformers.T5ForConditionalGeneration(config).eval()
prompt = torch.randint(2, 99, (2, 7))
expected = model.generate(prompt, num_beams=3, max_new_tokens=8, min_new_tokens=8)

for stack in (model.encoder, model.decoder):
    for index, block in enumerate(stack.block):
        stack.block[index] = compile_module(block, sys.argv[1])
tokens = model.generate(prompt, num_beams=3, max_new_tokens=8, min_new_tokens=8)

assert tokens.equal(expected) and len(tokens.unique()) > 2
assert status.snapshot()["calls"][sys.argv[1]] > 0
print(status.snapshot()["compiles"], *tokens.flatten().tolist())
