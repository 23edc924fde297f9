// Everything in the headwise::headwise target.
#pragma once

#include <torch/types.h>
#include <torch/utils.h>

#include "headwise/io/safetensors.h"
#include "headwise/io/tensors.h"
#include "headwise/nn/attention_head.h"
#include "headwise/nn/convert.h"
#include "headwise/nn/dot_product.h"
#include "headwise/nn/key_value_cache.h"
#include "headwise/nn/module_weights.h"
#include "headwise/nn/multi_head_attention.h"
#include "headwise/nn/per_head_attention.h"
#include "headwise/nn/transformer_layers.h"
#include "headwise/ops/attention.h"
#include "headwise/ops/attention/patterns.h"
#include "headwise/ops/layers/rotary.h"
#include "headwise/page/attention_page.h"
