"""A small Mistral with a window, on headwise's attention and on eager attention."""

import headwise
import torch
from transformers import AutoModelForCausalLM, MistralConfig

config = MistralConfig(
    vocab_size=100, hidden_size=64, intermediate_size=128, num_hidden_layers=2, sliding_window=8
)

headwise.register_with_transformers()
model = AutoModelForCausalLM.from_config(config, attn_implementation="headwise")

tokens = torch.randint(100, (2, 32))
logits = model(tokens).logits
model.set_attn_implementation("eager")
torch.testing.assert_close(logits, model(tokens).logits)
