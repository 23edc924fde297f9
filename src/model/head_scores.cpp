#include "model/head_scores.h"

#include <ATen/ATen.h>

#include "nn/evaluation_mode.h"

namespace headwise::model {

HeadScores head_scores(Transformer model, const at::Tensor& tokens) {
  const nn::EvaluationMode evaluating(*model);
  const at::Tensor weights =  // [layers,B,H,L,L]
      at::stack(model->attention_weights(tokens.to(model->device()))).to(at::kCPU, at::kFloat);
  const at::Tensor rows = tokens.cpu();
  const at::Tensor is_same_before = (rows.unsqueeze(2) == rows.unsqueeze(1)).tril(-1);  // [B,L,L]
  const at::Tensor follows_that = is_same_before.roll(1, 2).unsqueeze(1);
  return {(weights * follows_that).sum({1, 3, 4}) / is_same_before.any(2).sum(),
          weights.diagonal(-1, 3, 4).mean({1, 3})};
}

}  // namespace headwise::model
