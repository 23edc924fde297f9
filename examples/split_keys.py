"""Attention over keys that are split among processes: torchrun --nproc-per-node 2 split_keys.py.

Every rank has all the queries, but only its own share of the keys and values.
"""

import headwise
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_gather

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
share = 100
q, all_k, all_v = (torch.randn(1, 4, ranks * share, 32, requires_grad=True) for _ in range(3))
own = slice(rank * share, (rank + 1) * share)
k, v = (x[:, :, own].detach().requires_grad_() for x in (all_k, all_v))

output, lse = headwise.attention_with_lse(q, k, v, causal=True, query_offset=-rank * share)
output, lse = headwise.merge_attention(zip(all_gather(output), all_gather(lse), strict=True))

# Each rank's loss is a part of the whole, and gathering sums the gradients on their way back.
output[:, :, own].square().sum().backward()
dist.all_reduce(q.grad)

whole = headwise.attention(q, all_k, all_v, causal=True)
of_q, of_k, of_v = torch.autograd.grad(whole.square().sum(), (q, all_k, all_v))
torch.testing.assert_close(
    (output, q.grad, k.grad, v.grad),
    (whole, of_q, of_k[:, :, own], of_v[:, :, own]),
    rtol=1e-4,
    atol=1e-4,
)
print(f"rank {rank}: the output and the gradients are those of one call")
dist.destroy_process_group()
