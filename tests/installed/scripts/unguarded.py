import sys

import torch

from comfyui_slipstream import compile_module
from comfyui_slipstream.modules.runtime import status

print("started")


class ConvAddRelu(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x, y=None, alpha=1, beta_gamma=None, generator=None):
        x = self.conv(x)
        x = torch.relu(x if y is None else x.add(y, alpha=alpha))
        if beta_gamma is not None:
            x = x * beta_gamma[0] + beta_gamma[1]
        return x if generator is None else (x, x.mean())


module, x, y = ConvAddRelu(), torch.randn(2, 3, 8, 8), torch.randn(2, 3, 8, 8)
compiled = compile_module(module, engine=sys.argv[1])
calls = [
    {"y": y, "alpha": 0.5, "beta_gamma": (1, 0.5)},
    {"y": -y, "alpha": 0.25, "beta_gamma": (5, -1.5)},
    {"y": None, "beta_gamma": None},
    {"generator": torch.Generator()},
]
with torch.no_grad():
    for kwargs in calls:
        torch.testing.assert_close(compiled(x, **kwargs), module(x, **kwargs))
    other = ConvAddRelu()
    compiled.load_state_dict(other.state_dict())
    torch.testing.assert_close(compiled(x, **calls[0]), other(x, **calls[0]))
assert status.snapshot()["calls"][sys.argv[1]] == 5
print("finished")
