#pragma once

#include <c10/util/Exception.h>
#include <torch/nn/module.h>

#include <filesystem>

namespace headwise::train {

/// What the trainer throws when the loss or a weight stops being finite.
struct Divergence : c10::Error {
  using c10::Error::Error;
};

/// Throws if a parameter of `model`, which was loaded from `source`, is not finite.
inline void check_finite(const torch::nn::Module& model, const std::filesystem::path& source) {
  for (const auto& parameter : model.named_parameters()) {
    TORCH_CHECK(parameter->isfinite().all().item<bool>(), "the model in ", source.string(),
                " is damaged: its ", parameter.key(), " is not finite");
  }
}

}  // namespace headwise::train
