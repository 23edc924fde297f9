#include "experiments/attention_steps.h"

#include <ATen/TensorOperators.h>
#include <torch/utils.h>

#include "nn/inputs.h"
#include "ops/attention/reference.h"

namespace headwise::experiments {

AttentionSteps attention_steps(const StateDict& inputs, const AttentionOptions& options,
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
    return (call.alibi_gap != 0 ? scores - call.alibi.view({-1, 1, 1}) * std::abs(call.alibi_gap)
                                : scores)
        .view(weights.sizes());
  };
  const double scale = options.scale().value_or(1 / std::sqrt(static_cast<double>(q.size(-1))));
  const at::Tensor scores = scores_with(AttentionOptions().scale(1));

  AttentionSteps steps{
      {"q", "Q", q},
      {"k", "K", k},
      {"v", "V", v},
      {"scores", "scores = Q K^T", scores},
      {"scaled_scores", c10::str("scaled scores = scores x ", scale), scores * scale}};
  const ops::Call call = ops::checked_call("attention", q, k, v, options);
  if (call.hides_ahead() || call.hides_behind() ||
      !call.features.are_within({ops::Feature::Sinks, ops::Feature::Dropout})) {
    steps.push_back(
        {"final_scores", "final scores, after softcap, biases and masks", scores_with(options)});
  }
  steps.push_back({"weights",
                   call.sinks.defined() ? "weights = softmax of each row and its sink"
                                        : "weights = softmax of each row",
                   weights});
  steps.push_back(
      {"output", call.dropout > 0 ? "output = dropout(weights) V" : "output = weights V", output});
  return steps;
}

AttentionSteps multi_head_steps(const StateDict& inputs, AttentionOptions options,
                                std::int64_t seed) {
  const at::Tensor& x = inputs.at("x");
  const auto projected = [&](const char* matrix) {
    return x.matmul(inputs.at(matrix)).unsqueeze(0);
  };
  options = nn::with_each_tensor(options, [](const char* name, const at::Tensor& option) {
    return option.dim() == 3 ? option.unsqueeze(0)
                             : nn::for_all_heads(name, option, /*batched=*/false);
  });
  AttentionSteps steps = attention_steps(
      {{"q", projected("wq")}, {"k", projected("wk")}, {"v", projected("wv")}}, options, seed);
  for (AttentionStep& step : steps) {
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
  return steps;
}

}  // namespace headwise::experiments
