"""Trainable multi-head attention, over headwise's C++ library."""

from _headwise_launcher import BUILT

from headwise import nn
from headwise._convert import to_fused, to_per_head
from headwise._dot_product import DotProductAttention, ScaledDotProductAttention
from headwise._drop_in import scaled_dot_product_attention
from headwise._functions import AttentionOptions, attention, attention_weights
from headwise._head import AttentionHead
from headwise._language_model import LanguageModel, load
from headwise._module import MultiHeadAttention
from headwise._page import AttentionPage, attention_page
from headwise._per_head import PerHeadMultiHeadAttention
from headwise._transformers import register_with_transformers

__version__ = BUILT["version"]
__all__ = [
    "AttentionHead",
    "AttentionOptions",
    "AttentionPage",
    "DotProductAttention",
    "LanguageModel",
    "MultiHeadAttention",
    "PerHeadMultiHeadAttention",
    "ScaledDotProductAttention",
    "attention",
    "attention_page",
    "attention_weights",
    "load",
    "nn",
    "register_with_transformers",
    "scaled_dot_product_attention",
    "to_fused",
    "to_per_head",
]
