// A copy of a module's weight. Editing it where it is returned, as in `init::zeros_(weight(...))`,
// would seem to change the module and do nothing, so that throws. Kept in a variable, it is a
// tensor like any other.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/init.h>

namespace headwise {

class WeightCopy : public at::Tensor {
 public:
  explicit WeightCopy(at::Tensor copy) : at::Tensor(std::move(copy)) {}
  using at::Tensor::operator=;

  [[noreturn]] static void refuse_edit() {
    TORCH_CHECK(false,
                "headwise: this is a copy, and editing it leaves the module as it is; keep "
                "it in a variable, edit that, and give it to set_weight or set_bias");
  }

#define HEADWISE_REFUSE(edit)                          \
  using at::Tensor::edit;                              \
  template <class... Arguments>                        \
  at::Tensor edit(const Arguments&... /*unused*/) && { \
    refuse_edit();                                     \
  }
  HEADWISE_REFUSE(zero_)
  HEADWISE_REFUSE(fill_)
  HEADWISE_REFUSE(copy_)
  HEADWISE_REFUSE(normal_)
  HEADWISE_REFUSE(uniform_)
  HEADWISE_REFUSE(add_)
  HEADWISE_REFUSE(sub_)
  HEADWISE_REFUSE(mul_)
  HEADWISE_REFUSE(div_)
#undef HEADWISE_REFUSE
};

}  // namespace headwise

namespace torch::nn::init {

#define HEADWISE_REFUSE(initializer)                                                    \
  template <class... Arguments>                                                         \
  Tensor initializer(headwise::WeightCopy&& /*copy*/, const Arguments&... /*unused*/) { \
    headwise::WeightCopy::refuse_edit();                                                \
  }
// NOLINTBEGIN(readability-identifier-naming): LibTorch's names
HEADWISE_REFUSE(zeros_)
HEADWISE_REFUSE(ones_)
HEADWISE_REFUSE(constant_)
HEADWISE_REFUSE(eye_)
HEADWISE_REFUSE(normal_)
HEADWISE_REFUSE(uniform_)
HEADWISE_REFUSE(orthogonal_)
HEADWISE_REFUSE(sparse_)
HEADWISE_REFUSE(xavier_normal_)
HEADWISE_REFUSE(xavier_uniform_)
HEADWISE_REFUSE(kaiming_normal_)
HEADWISE_REFUSE(kaiming_uniform_)
// NOLINTEND(readability-identifier-naming)
#undef HEADWISE_REFUSE

}  // namespace torch::nn::init
