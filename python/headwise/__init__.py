"""Trainable multi-head attention, over headwise's C++ library."""

from headwise._drop_in import scaled_dot_product_attention
from headwise._functions import AttentionOptions, attention, attention_weights
from headwise._module import MultiHeadAttention

__all__ = [
    "AttentionOptions",
    "MultiHeadAttention",
    "attention",
    "attention_weights",
    "scaled_dot_product_attention",
]
