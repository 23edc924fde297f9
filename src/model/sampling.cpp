#include "headwise/model/sampling.h"

#include <ATen/ATen.h>

#include <cmath>
#include <random>

#include "model/fused_form.h"
#include "nn/evaluation_mode.h"

namespace headwise {
namespace {

std::int64_t draw_token(const at::Tensor& probabilities, std::mt19937_64& random) {
  const at::Tensor sums = probabilities.cumsum(0);
  // In [0, 1) from the generator's own bits, so a seed means the same on every platform.
  const double uniform = static_cast<double>(random() >> 11) * 0x1p-53;
  return (sums <= uniform * sums[-1]).sum().item<std::int64_t>();
}

}  // namespace

void SamplingOptions::check() const {
  TORCH_CHECK(temperature >= 0 && std::isfinite(temperature),
              "temperature must be 0 or more, but is ", temperature);
  TORCH_CHECK(top_k >= 0, "top_k must be 0 or more, but is ", top_k);
  TORCH_CHECK(top_p > 0 && top_p <= 1, "top_p must be in (0, 1], but is ", top_p);
}

at::Tensor sampling_probabilities(const at::Tensor& logits, const SamplingOptions& options) {
  options.check();
  TORCH_CHECK(logits.dim() == 1 && logits.numel() > 0, "the logits must be [V], but got ",
              logits.sizes());
  const at::Tensor exact = logits.detach().to(at::kCPU, at::kDouble);
  const auto [largest, likeliest] = exact.max(0);
  TORCH_CHECK(std::isfinite(largest.item<double>()), "the model's logits are not finite");
  if (options.temperature == 0) {
    return at::zeros_like(exact).index_fill_(0, likeliest, 1);
  }
  at::Tensor all = ((exact - largest) / options.temperature).softmax(0);
  if (options.top_k == 0 && options.top_p == 1) {
    return all;
  }
  auto [chances, order] = all.sort(/*stable=*/true, 0, /*descending=*/true);
  if (options.top_k > 0) {
    chances.slice(0, options.top_k).zero_();
  }
  chances /= chances.sum();
  chances.masked_fill_(chances.cumsum(0) - chances >= options.top_p, 0);
  return all.scatter(0, order, chances / chances.sum());
}

void generate(Transformer model, std::vector<std::int64_t> prompt, std::int64_t count,
              const SamplingOptions& options, const std::function<bool(std::int64_t)>& on_token) {
  options.check();
  TORCH_CHECK(!prompt.empty(), "the prompt must hold at least one token");
  TORCH_CHECK(count >= 0, "the number of tokens must be 0 or more, but is ", count);
  model = model::in_fused_form(model);
  const nn::EvaluationMode evaluating(*model);
  const auto as_row = [device = model->device()](at::IntArrayRef tokens) {
    return at::tensor(tokens).unsqueeze(0).to(device);
  };
  std::mt19937_64 random(options.seed);
  const auto draw = [&](const at::Tensor& logits) {
    return draw_token(sampling_probabilities(logits.flatten(), options), random);
  };
  const std::int64_t context = model->options.context;
  if (model->options.head == Head::Label) {
    if (count > 0) {
      on_token(draw(model(as_row(prompt))));
    }
    return;
  }
  const bool answers = model->options.head == Head::Decoder;
  count = answers ? std::min(count, context - 1) : count;
  TransformerImpl::Cache cache =
      answers
          ? model->cache_for_answer(as_row(prompt))
          : model->make_cache(1, std::min(context, std::ssize(prompt) + std::min(count, context)));

  // The cache's tokens, and then the new ones.
  std::vector<std::int64_t> text = answers ? std::vector<std::int64_t>{0} : std::move(prompt);
  const auto keep_last = [&](std::int64_t tokens) {
    text.erase(text.begin(), text.end() - std::min(tokens, std::ssize(text)));
  };
  keep_last(context);
  for (std::int64_t i = 0; i < count; ++i) {
    if (std::ssize(text) > context) {
      keep_last((context + 1) / 2);
      cache.truncate(0);
    }
    const at::Tensor fresh = as_row(at::IntArrayRef(text).slice(cache.length()));
    if (!on_token(text.emplace_back(draw(model->next_logits(fresh, cache))))) {
      return;
    }
  }
}

}  // namespace headwise
