"""Beam search in its plainest form, with no end token: beam_search.py RUN PROMPT."""

import sys

import headwise
import torch

model = headwise.load(sys.argv[1])
texts, scores, beams = model.encode(sys.argv[2]), torch.zeros(1), 4

cache = model.make_cache(batch=1)
with torch.no_grad():
    for _ in range(20):
        logits = model(texts[:, cache.length() :], cache=cache)[:, -1]  # [beams,V]
        scores, places = (scores[:, None] + logits.log_softmax(-1)).flatten().topk(beams)
        rows, tokens = places // logits.shape[1], places % logits.shape[1]
        cache.select(rows)
        texts = torch.cat([texts[rows], tokens[:, None]], 1)

print(model.decode(texts[0]))
