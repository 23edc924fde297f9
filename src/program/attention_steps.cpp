#include "program/attention_steps.h"

#include <ATen/TensorOperators.h>
#include <torch/utils.h>

#include <iostream>

#include "ops/attention/reference.h"
#include "program/table.h"

namespace headwise::program {
namespace {

io::Json nested_lists(const at::Tensor& values) {
  if (values.dim() == 0) {
    return values.item<double>();
  }
  io::Json list = io::Json::array();
  for (const at::Tensor& part : values.unbind()) {
    list.push_back(nested_lists(part));
  }
  return list;
}

/// The matrices side by side, one set for each index of their leading dimensions.
void print_matrices(const std::vector<at::Tensor>& sides, const std::string& place, int decimals) {
  const at::Tensor& first = sides.front();
  std::vector<std::vector<std::string>> rows;
  for (std::int64_t i = 0; i < first.size(0); ++i) {
    if (first.dim() > 2) {
      std::vector<at::Tensor> parts = sides;
      std::ranges::transform(parts, parts.begin(), [&](const at::Tensor& x) { return x[i]; });
      print_matrices(parts, c10::str(place, "[", i, "]"), decimals);
      continue;
    }
    rows.push_back({i == 0 ? place : ""});
    for (const at::Tensor& side : sides) {
      if (&side != &first) {
        rows.back().emplace_back(side[i].allclose(first[i], 0, 0, /*equal_nan=*/true) ? "  "
                                                                                      : "->");
      }
      for (const at::Tensor& value : side[i].unbind()) {
        rows.back().push_back(fixed(value.item<double>() + 0.0, decimals));  // no "-0"
      }
    }
  }
  print_table(std::cout, rows);
}

}  // namespace

AttentionSteps::AttentionSteps(const StateDict& inputs, const AttentionOptions& options,
                               std::int64_t seed) {
  const at::Tensor& q = inputs.at("q");
  const at::Tensor& k = inputs.at("k");
  const at::Tensor& v = inputs.at("v");
  torch::manual_seed(seed);
  const at::Tensor output = attention(q, k, v, options);
  const at::Tensor weights = attention_weights(q, k, options);
  const auto scores_with = [&](const AttentionOptions& some) {
    return ops::formula(ops::checked_call("attention", q, k, {}, some))
        .scores.view(weights.sizes());
  };
  const double scale = options.scale().value_or(1 / std::sqrt(static_cast<double>(q.size(-1))));
  const at::Tensor scores = scores_with(AttentionOptions().scale(1));

  steps_ = {{"q", "Q", q},
            {"k", "K", k},
            {"v", "V", v},
            {"scores", "scores = Q K^T", scores},
            {"scaled_scores", c10::str("scaled scores = scores x ", scale), scores * scale}};
  const ops::Call call = ops::checked_call("attention", q, k, v, options);
  if (call.hides_ahead() || call.hides_behind() || call.may_hide_a_whole_row() ||
      call.softcap != 0 || call.alibi.defined()) {
    steps_.push_back(
        {"final_scores", "final scores, after softcap, biases and masks", scores_with(options)});
  }
  steps_.push_back({"weights",
                    call.sinks.defined() ? "weights = softmax of each row and its sink"
                                         : "weights = softmax of each row",
                    weights});
  steps_.push_back(
      {"output", call.dropout > 0 ? "output = dropout(weights) V" : "output = weights V", output});
}

void AttentionSteps::print(const std::optional<AttentionSteps>& after, int decimals) const {
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    std::vector sides{steps_[i].values};
    const bool changed =
        after && !after->steps_[i].values.allclose(sides[0], 0, 0, /*equal_nan=*/true);
    if (changed) {
      sides.push_back(after->steps_[i].values);
    }
    const char* note = changed ? "  (before -> after)" : "  (unchanged)";
    std::cout << (i > 0 ? "\n" : "") << steps_[i].title << (after ? note : "") << '\n';
    print_matrices(sides, "", decimals);
  }
}

StateDict AttentionSteps::tensors() const {
  StateDict tensors;
  for (const Step& step : steps_) {
    tensors[step.key] = step.values;
  }
  return tensors;
}

io::Json AttentionSteps::json() const {
  io::Json json;
  for (const Step& step : steps_) {
    json[step.key] = nested_lists(step.values);
  }
  return json;
}

}  // namespace headwise::program
