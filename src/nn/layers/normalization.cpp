#include "nn/layers/normalization.h"

#include <ATen/ops/layer_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rms_norm.h>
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

at::Tensor Normalization::forward(const at::Tensor& x) const {
  return kind_ == Norm::Layer ? at::layer_norm(x, {width_}, weight_, bias_, epsilon_)
                              : at::rms_norm(x, {width_}, weight_, epsilon_);
}

void Normalization::pretty_print(std::ostream& stream) const {
  stream << (kind_ == Norm::Layer ? "LayerNorm(" : "RMSNorm(") << width_ << ')';
}

}  // namespace headwise::nn
