// One attention call, step by step, as `headwise attend` shows it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "headwise/nn/projections.h"
#include "headwise/ops/attention.h"
#include "io/json.h"

namespace headwise::program {

class AttentionSteps {
 public:
  /// `inputs` holds q, k and v. The `seed` fixes any dropout.
  AttentionSteps(const StateDict& inputs, const AttentionOptions& options, std::int64_t seed);

  /// Prints each step; with `after`, the two side by side.
  void print(const std::optional<AttentionSteps>& after, int decimals) const;
  StateDict tensors() const;
  /// A value that JSON cannot hold, such as a hidden key's score, is null.
  io::Json json() const;

 private:
  struct Step {
    std::string key;
    std::string title;
    at::Tensor values;
  };

  std::vector<Step> steps_;
};

}  // namespace headwise::program
