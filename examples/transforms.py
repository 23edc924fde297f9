"""A gradient for each sample, and a forward-mode derivative, through a module."""

import headwise
import torch
from torch import Tensor
from torch.func import functional_call, grad, jvp, vmap

attention = headwise.MultiHeadAttention(d_model=16, num_heads=4)
x, direction = torch.randn(2, 32, 10, 16)


def loss(parameters: dict[str, Tensor], sample: Tensor) -> Tensor:
    output: Tensor = functional_call(attention, parameters, sample, {"causal": True})
    return output.square().sum()


parameters = dict(attention.named_parameters())

per_sample = vmap(grad(loss), in_dims=(None, 0))(parameters, x)
output, tangent = jvp(attention, (x,), (direction,))

torch.testing.assert_close(
    per_sample["W_q.weight"].sum(0), grad(loss)(parameters, x)["W_q.weight"], rtol=0, atol=1e-4
)
difference = (attention(x + 0.01 * direction) - attention(x - 0.01 * direction)) / 0.02
torch.testing.assert_close(tangent, difference, rtol=0, atol=1e-3)
