#pragma once

#include <torch/nn/cloneable.h>

#include "headwise/nn/layer_choices.h"
#include "ops/layers/norm.h"

namespace headwise::nn {

/// LayerNorm or RMS norm over the last dimension. Only LayerNorm can have a bias.
class Normalization : public torch::nn::Cloneable<Normalization> {
 public:
  Normalization(Norm kind, std::int64_t width, double epsilon, bool bias);

  at::Tensor forward(const at::Tensor& x) const { return of_sum({x}).normed; }
  ops::NormedSum of_sum(const ops::Residual& stream, bool for_products = false) const;
  void reset() override;
  void reset_parameters();
  void pretty_print(std::ostream& stream) const override;

 private:
  Norm kind_;
  std::int64_t width_;
  double epsilon_;
  bool has_bias_;
  at::Tensor weight_;
  at::Tensor bias_;
};

}  // namespace headwise::nn
