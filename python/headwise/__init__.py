"""Trainable multi-head attention, over headwise's C++ library."""

from _headwise_launcher import BUILT

from headwise import nn
from headwise._cache import KeyValueCache
from headwise._convert import to_fused, to_per_head
from headwise._dot_product import DotProductAttention, ScaledDotProductAttention
from headwise._drop_in import scaled_dot_product_attention
from headwise._functions import (
    AttentionOptions,
    attention,
    attention_weights,
    attention_with_lse,
    merge_attention,
)
from headwise._head import AttentionHead
from headwise._language_model import LanguageModel, load
from headwise._module import MultiHeadAttention
from headwise._page import AttentionPage, attention_page
from headwise._patterns import (
    block_ranges,
    neighbourhood_ranges,
    prefix_lm_ranges,
    t5_relative_bias,
    tree_ranges,
    window_ranges,
)
from headwise._per_head import PerHeadMultiHeadAttention
from headwise._transformers import register_with_transformers

__version__ = BUILT["version"]
__all__ = [
    "AttentionHead",
    "AttentionOptions",
    "AttentionPage",
    "DotProductAttention",
    "KeyValueCache",
    "LanguageModel",
    "MultiHeadAttention",
    "PerHeadMultiHeadAttention",
    "ScaledDotProductAttention",
    "attention",
    "attention_page",
    "attention_weights",
    "attention_with_lse",
    "block_ranges",
    "load",
    "merge_attention",
    "neighbourhood_ranges",
    "nn",
    "prefix_lm_ranges",
    "register_with_transformers",
    "scaled_dot_product_attention",
    "t5_relative_bias",
    "to_fused",
    "to_per_head",
    "tree_ranges",
    "window_ranges",
]
