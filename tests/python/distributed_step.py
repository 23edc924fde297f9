"""Under torchrun: each process takes its share of one batch, and the first saves the gradients."""

import sys

import headwise
import torch
from torch import distributed


def module_and_batch():
    torch.manual_seed(0)
    return headwise.MultiHeadAttention(16, 4, num_kv_heads=2), torch.randn(8, 20, 16)


def gradients(module, batch):
    module(batch, causal=True).square().mean().backward()
    return [parameter.grad for parameter in module.parameters()]


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    module, batch = module_and_batch()
    share = batch.chunk(distributed.get_world_size())[distributed.get_rank()]
    result = gradients(torch.nn.parallel.DistributedDataParallel(module), share)
    if distributed.get_rank() == 0:
        torch.save(result, sys.argv[1])
    distributed.barrier()
    distributed.destroy_process_group()
