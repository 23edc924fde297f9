"""Opens a run, switches one of its heads off, and saves it: edit_a_run.py RUN OUT."""

import sys

import headwise
import torch

run, edited = sys.argv[1:]

model = headwise.load(run)
tokens = model.encode("1 sat on")  # [1,L]
logits = model(tokens)  # [1,L,V]
page = headwise.attention_page(model.attention_weights(tokens), [*map(model.decode, tokens[0])])

attention = model.blocks[0].attention
attention.set_weight("output", torch.zeros_like(attention.get_weight("output", head=1)), head=1)
print(model.generate("1 sat on", 40, temperature=0))
model.save(edited)

assert not headwise.load(edited)(tokens).allclose(logits)
