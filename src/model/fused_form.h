#pragma once

#include "headwise/model/transformer.h"

namespace headwise::model {

/// The model itself, or a copy of it that can decode through a cache.
inline Transformer in_fused_form(Transformer model) {
  if (model->options.attention == AttentionForm::Fused) {
    return model;
  }
  TransformerOptions options = model->options;
  options.attention = AttentionForm::Fused;
  Transformer fused(options, model->state_dict());
  const at::Tensor like = model->parameters().front();
  fused->to(like.device(), like.scalar_type());
  fused->set_backend(model->backend());
  return fused;
}

}  // namespace headwise::model
