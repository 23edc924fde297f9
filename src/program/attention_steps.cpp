#include "program/attention_steps.h"

#include <ATen/TensorOperators.h>
#include <torch/utils.h>

#include <iostream>

#include "nn/inputs.h"
#include "ops/attention/reference.h"
#include "program/nested_lists.h"
#include "program/table.h"

namespace headwise::program {
namespace {

struct Format {
  std::vector<std::string> row_labels;
  std::vector<std::string> column_labels;
  int decimals;
};

std::vector<std::string> headings_of(std::size_t sides, const Format& format) {
  std::vector<std::string> headings(format.row_labels.empty() ? 0 : 1);
  for (std::size_t side = 0; side < sides; ++side) {
    headings.emplace_back();
    std::ranges::transform(format.column_labels, std::back_inserter(headings), printable);
  }
  return headings;
}

/// The matrices side by side, one set for each index of their leading dimensions.
void print_matrices(const std::vector<at::Tensor>& sides, const std::string& place,
                    const Format& format) {
  const at::Tensor& first = sides.front();
  const bool has_labels = !format.row_labels.empty();
  std::vector<std::vector<std::string>> rows;
  if (first.dim() == 2 && !format.column_labels.empty()) {
    rows.push_back(headings_of(sides.size(), format));
  }
  for (std::int64_t i = 0; i < first.size(0); ++i) {
    if (first.dim() > 2) {
      std::vector<at::Tensor> parts = sides;
      std::ranges::transform(parts, parts.begin(), [&](const at::Tensor& x) { return x[i]; });
      print_matrices(parts, c10::str(place, "[", i, "]"), format);
      continue;
    }
    rows.push_back({i == 0 ? place : ""});
    if (has_labels) {
      rows.back().push_back(printable(format.row_labels.at(i)));
    }
    for (const at::Tensor& side : sides) {
      if (&side != &first) {
        rows.back().emplace_back(side[i].allclose(first[i], 0, 0, /*equal_nan=*/true) ? "  "
                                                                                      : "->");
      }
      for (const at::Tensor& value : side[i].unbind()) {
        rows.back().push_back(fixed(value.item<double>() + 0.0, format.decimals));  // no "-0"
      }
    }
  }
  print_table(std::cout, rows, has_labels ? 2 : 1);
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
    const ops::Call call = ops::checked_call("attention", q, k, {}, some);
    const at::Tensor scores = ops::formula(call).scores;
    return (call.alibi_gap > 0 ? scores - call.alibi.view({-1, 1, 1}) * call.alibi_gap : scores)
        .view(weights.sizes());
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

AttentionSteps AttentionSteps::of_heads(const StateDict& inputs, AttentionOptions options,
                                        std::int64_t seed) {
  const at::Tensor& x = inputs.at("x");
  const auto projected = [&](const char* matrix) {
    return x.matmul(inputs.at(matrix)).unsqueeze(0);
  };
  options = nn::with_each_tensor(options, [](const char* name, const at::Tensor& option) {
    return option.dim() == 3 ? option.unsqueeze(0)
                             : nn::for_all_heads(name, option, /*batched=*/false);
  });
  AttentionSteps all({{"q", projected("wq")}, {"k", projected("wk")}, {"v", projected("wv")}},
                     options, seed);
  std::vector<Step>& steps = all.steps_;
  for (Step& step : steps) {
    step.values = step.values.squeeze(0);  // [H,L,*]
    step.title += step.title.size() == 1 ? " = X W_" + step.title + ", for each head" : "";
  }
  const at::Tensor concatenated = steps.back().values.transpose(0, 1).flatten(1);
  steps.back().key = "heads";
  steps.back().title = "each head's " + steps.back().title;
  steps.insert(steps.begin(), {"x", "X", x});
  steps.push_back({"concatenated", "concatenated = the heads side by side", concatenated});
  if (inputs.contains("wo")) {
    steps.push_back({"output", "output = concatenated W_O", concatenated.matmul(inputs.at("wo"))});
  }
  return all;
}

void AttentionSteps::print(const std::optional<AttentionSteps>& after, const Labels& labels,
                           int decimals) const {
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    std::vector sides{steps_[i].values};
    const bool changed =
        after && !after->steps_[i].values.allclose(sides[0], 0, 0, /*equal_nan=*/true);
    if (changed) {
      sides.push_back(after->steps_[i].values);
    }
    const char* note = changed ? "  (before -> after)" : "  (unchanged)";
    std::cout << (i > 0 ? "\n" : "") << steps_[i].title << (after ? note : "") << '\n';
    const std::string& key = steps_[i].key;
    const bool has_key_columns = key == "weights" || key.ends_with("scores");
    print_matrices(sides, "",
                   {key == "k" || key == "v" ? labels.keys : labels.queries,
                    has_key_columns ? labels.keys : std::vector<std::string>(), decimals});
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
