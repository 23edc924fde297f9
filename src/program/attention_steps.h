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
  /// Multi-head self-attention. `inputs` holds x [L,E], wq, wk and wv [H,E,width], and perhaps wo.
  static AttentionSteps of_heads(const StateDict& inputs, AttentionOptions options,
                                 std::int64_t seed);

  /// The labels of the queries' rows and of the keys'. Either list may be empty.
  struct Labels {
    std::vector<std::string> queries;
    std::vector<std::string> keys;
  };

  /// Prints each step; with `after`, the two side by side.
  void print(const std::optional<AttentionSteps>& after, const Labels& labels, int decimals) const;
  StateDict tensors() const;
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
