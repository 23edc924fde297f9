"""One module learns to give each token the mean of the tokens so far."""

import headwise
import torch

torch.manual_seed(0)
attention = headwise.MultiHeadAttention(d_model=16, num_heads=4)
optimizer = torch.optim.Adam(attention.parameters(), lr=0.01)
for _ in range(300):
    x = torch.randn(32, 10, 16)  # [batch, length, d_model]
    means = x.cumsum(1) / torch.arange(1, 11).view(10, 1)
    loss = torch.nn.functional.mse_loss(attention(x, causal=True), means)
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
print("loss", loss.item())
raise SystemExit(0 if loss < 0.01 else 1)
