// Textbook examples, computed in float64 with NumPy, through the modules.
#include <nlohmann/json.hpp>

#include <fstream>

#include "headwise/headwise.h"
#include "support/testing.h"

namespace headwise::test {
namespace {

at::Tensor tensor_of(const nlohmann::json& value) {
  if (!value.is_array()) {
    return at::scalar_tensor(value.get<double>(), at::kDouble);
  }
  std::vector<at::Tensor> rows;
  for (const auto& row : value) {
    rows.push_back(tensor_of(row));
  }
  return at::stack(rows);
}

class WorkedExamples : public OnDevice {
 protected:
  static std::map<std::string, at::Tensor> example(const std::string& name) {
    const auto all =
        nlohmann::json::parse(std::ifstream(HEADWISE_TESTS "/nn/worked_examples.json"));
    std::map<std::string, at::Tensor> tensors;
    for (const auto& item : all.at(name).items()) {
      tensors[item.key()] = tensor_of(item.value()).to(device(), at::kFloat);
    }
    return tensors;
  }

  template <class Module>
  static void check_single_head(Module module, const std::string& name) {
    auto e = example(name);
    EXPECT_TRUE(close(module(e["q"], e["k"], e["v"], options()), e["output"], 1e-6));
    EXPECT_TRUE(close(module->weights(e["q"], e["k"], options()), e["weights"], 1e-6));
  }

  static void check_scaled(const std::string& name) {
    check_single_head(ScaledDotProductAttention(), name);

    const std::int64_t width = example(name)["q"].size(1);
    AttentionHead head(AttentionHeadOptions(width, width).bias(false));
    for (const Projection projection : {Projection::Query, Projection::Key, Projection::Value}) {
      head->set_weight(projection, at::eye(width));
    }
    head->to(device());
    check_single_head(head, name);
  }

  /// The example's head `h` computes x @ w_q[h], so its matrices are transposed.
  template <class Module>
  static void check_multi_head() {
    auto e = example("multi_head");
    Module module(MultiHeadAttentionOptions(4, 2).bias(false));
    module->to(device());
    for (const std::int64_t h : {0, 1}) {
      module->set_weight(Projection::Query, h, e["w_q"][h].t());
      module->set_weight(Projection::Key, h, e["w_k"][h].t());
      module->set_weight(Projection::Value, h, e["w_v"][h].t());
    }
    module->set_weight(Projection::Output, e["w_o"].t());
    EXPECT_TRUE(close(module(e["x"], options()), e["output"]));
  }

  /// Equal scores plus a bias of log(weights) give exactly the example's weights.
  template <class Module>
  static void check_concatenation() {
    auto e = example("two_heads_concatenated");
    Module module(MultiHeadAttentionOptions(4, 2).bias(false));
    module->to(device());
    module->set_weight(Projection::Value, at::eye(4));
    module->set_weight(Projection::Output, at::eye(4));
    const at::Tensor values = at::cat({e["v"][0], e["v"][1]}, 1);
    const at::Tensor out = module(floats({0, 0, 0, 0}).view({1, 4}), values, values,
                                  options().bias(e["weights"].log().view({1, 2, 1, 3})));
    EXPECT_TRUE(close(out[0], e["concatenated"], 1e-6));
  }
};
HEADWISE_ON_EVERY_BACKEND(WorkedExamples);

TEST_P(WorkedExamples, UnscaledOneQuery) {
  check_single_head(DotProductAttention(), "unscaled_one_query");
}
TEST_P(WorkedExamples, UnscaledSaturated) {
  check_single_head(DotProductAttention(), "unscaled_saturated");
}
TEST_P(WorkedExamples, ScaledTwoQueries) { check_scaled("scaled_two_queries"); }
TEST_P(WorkedExamples, ThreePositions) { check_scaled("three_positions"); }
TEST_P(WorkedExamples, QueryChanged) { check_scaled("three_positions_query_changed"); }
TEST_P(WorkedExamples, ValueChanged) { check_scaled("three_positions_value_changed"); }

TEST_P(WorkedExamples, TwoHeadsConcatenated) {
  check_concatenation<PerHeadMultiHeadAttention>();
  check_concatenation<MultiHeadAttention>();
}

TEST_P(WorkedExamples, MultiHead) {
  check_multi_head<PerHeadMultiHeadAttention>();
  check_multi_head<MultiHeadAttention>();
}

}  // namespace
}  // namespace headwise::test
