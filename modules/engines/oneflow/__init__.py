"""Runs programs as OneFlow `nn.Graph` plans. Only `engine.py` may be imported without OneFlow."""
