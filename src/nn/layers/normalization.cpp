#include "nn/layers/normalization.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

namespace headwise::nn {

Normalization::Normalization(Norm kind, std::int64_t width, double epsilon, bool bias)
    : kind_(kind), width_(width), epsilon_(epsilon), has_bias_(bias && kind == Norm::Layer) {
  Normalization::reset();
}

void Normalization::reset() {
  weight_ = register_parameter("weight", at::ones({width_}));
  if (has_bias_) {
    bias_ = register_parameter("bias", at::zeros({width_}));
  }
}

void Normalization::reset_parameters() {
  weight_.detach().fill_(1);
  if (has_bias_) {
    bias_.detach().zero_();
  }
}

ops::NormedSum Normalization::of_sum(const ops::Residual& stream, bool for_products) const {
  return ops::normed_sum(stream, {weight_, bias_, kind_ == Norm::Layer, epsilon_}, for_products);
}

void Normalization::pretty_print(std::ostream& stream) const {
  stream << (kind_ == Norm::Layer ? "LayerNorm(" : "RMSNorm(") << width_ << ')';
}

}  // namespace headwise::nn
