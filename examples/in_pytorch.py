"""headwise inside PyTorch's own transformer layers, which are then exported."""

import headwise
import torch
from torch import nn

layer = nn.TransformerEncoderLayer(d_model=32, nhead=4, batch_first=True)
model = nn.TransformerEncoder(layer, num_layers=2).eval()
x = torch.randn(2, 10, 32)
before = model(x)

headwise.nn.convert(model)
torch.testing.assert_close(model(x), before)

length = torch.export.Dim("length")
exported = torch.export.export(model, (x,), dynamic_shapes=[{1: length}]).run_decompositions()
shorter = torch.randn(2, 7, 32)
torch.testing.assert_close(exported.module()(shorter), model(shorter))
