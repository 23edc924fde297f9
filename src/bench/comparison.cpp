#include "bench/comparison.h"

#include <ATen/ATen.h>
#include <torch/utils.h>

#include "bench/contenders.h"
#include "os/memory.h"
#include "train/optimizer.h"

namespace headwise::bench {
namespace {

MultiHeadAttention new_module(const ModuleCase& c) {
  MultiHeadAttention module(c.width, c.heads);
  module->to(c.device, c.type);
  return module;
}

std::vector<Contender> picked(std::vector<Contender> all, const std::vector<std::string>& keys) {
  for (const std::string& key : keys) {
    TORCH_CHECK(std::ranges::count(all, key, &Contender::key) > 0, key,
                " is not among these contenders");
  }
  std::erase_if(all, [&](const Contender& x) {
    return !keys.empty() && std::ranges::count(keys, x.key) == 0;
  });
  return all;
}

std::vector<Contender> new_contenders(const ModuleCase& c) {
  torch::manual_seed(0);
  return picked(c.layer ? layer_contenders(c) : all_contenders(new_module(c), c.length, c.causal),
                c.only);
}

/// The contenders' weights in float64.
Contender new_oracle(const ModuleCase& c) {
  torch::manual_seed(0);
  Contender oracle = c.layer ? layer_contenders(c).front()
                             : fused_contender(new_module(c), AttentionOptions().causal(c.causal));
  oracle.module->to(at::kDouble);
  return oracle;
}

at::Tensor new_input(const ModuleCase& c) {
  return at::randn({c.batch, c.length, c.width}, at::device(c.device).dtype(c.type));
}

/// The output, the input's gradient, then the weights'.
std::vector<at::Tensor> results_of(const Contender& contender, const at::Tensor& input,
                                   const at::Tensor& grad_out) {
  const at::Tensor x = input.detach().requires_grad_();
  const at::Tensor out = contender.forward(x);
  out.backward(grad_out);
  std::vector<at::Tensor> results = contender.gradients();
  results.insert(results.begin(), {out.detach(), x.grad()});
  contender.module->zero_grad();
  return results;
}

void check_modules_fit(const ModuleCase& c) {
  const auto size = [](std::int64_t n) { return static_cast<double>(n); };
  const double tokens = size(c.batch) * size(c.length);
  const double doubles = 4 * tokens * size(c.length) * size(c.heads) + 16 * tokens * size(c.width) +
                         32 * size(c.width) * size(c.width) +
                         (c.layer ? 4 * size(c.feedforward) * (tokens + 4 * size(c.width)) : 0);
  os::check_fits_in_memory(doubles * sizeof(double),
                           "this comparison, whose reference builds the whole score matrix,",
                           "; lower --batch, --length or --width");
}

}  // namespace

std::vector<ContenderResult> compare_modules(const ModuleCase& problem, double seconds) {
  if (problem.device.is_cpu()) {
    check_modules_fit(problem);
  }
  const std::vector<Contender> contenders = new_contenders(problem);
  const at::Tensor x = new_input(problem);
  const at::Tensor grad_out = new_input(problem);

  const Contender oracle = new_oracle(problem);
  oracle.module->eval();  // agreement is without dropout, and time and memory with it
  const auto exact = results_of(oracle, x.to(at::kDouble), grad_out.to(at::kDouble));

  std::vector<ContenderResult> results;
  std::vector<Timed> timed;  // forward, then backward, for each
  FreshValues fresh(x.numel(), x.options());
  at::Tensor out;
  for (const Contender& contender : contenders) {
    ContenderResult& result = results.emplace_back(ContenderResult{contender.name, contender.key});
    for (const at::Tensor& parameter : contender.module->parameters()) {
      result.parameters += parameter.numel();
    }
    contender.module->eval();
    const std::vector<at::Tensor> found = results_of(contender, x, grad_out);
    contender.module->train();
    for (std::size_t i = 0; i < exact.size(); ++i) {
      double& worst = i == 0 ? result.output_difference : result.gradient_difference;
      const Difference all = difference(found[i], exact[i]);
      // Rounding can move an input of ReLU across 0, which changes that one token's gradient.
      const bool has_jumps = problem.layer && i > 0;
      worst =
          std::max(worst, has_jumps ? all.rms / exact[i].abs().max().item<double>() : all.largest);
    }
    result.peak_bytes = peak_memory(problem.device, [&] { results_of(contender, x, grad_out); });

    const auto reset = [&] {
      out.reset();
      contender.module->zero_grad();
      fresh.fill(x);
    };
    const auto forward = [&] { out = contender.forward(x.detach().requires_grad_()); };
    timed.push_back({reset, forward});
    timed.push_back({[=] {
                       reset();
                       forward();
                     },
                     [&] { out.backward(grad_out); }});
  }

  const std::vector<Timing> timings = time_in_turn(timed, problem.device, seconds);
  for (std::size_t i = 0; i < results.size(); ++i) {
    results[i].forward = timings[2 * i];
    results[i].backward = timings[2 * i + 1];
  }
  return results;
}

std::vector<std::vector<double>> compare_learning(const ModuleCase& problem, std::int64_t steps,
                                                  const std::function<void(double)>& on_progress) {
  TORCH_CHECK(problem.type != at::kHalf,
              "training needs float32, float64 or bfloat16: float16 cannot hold Adam's moments");
  torch::manual_seed(0);
  const MultiHeadAttention source = new_module(problem);
  const Contender teacher =
      fused_contender(new_module(problem), AttentionOptions().causal(problem.causal));
  std::vector<std::vector<double>> curves;
  const auto contenders =
      picked(all_contenders(source, problem.length, problem.causal), problem.only);
  double done = 0;
  for (const Contender& contender : contenders) {
    torch::manual_seed(1);
    train::Optimizer optimizer(*contender.module, {}, {.weight_decay = 0});
    std::vector<double>& losses = curves.emplace_back();
    for (std::int64_t step = 0; step < steps; ++step) {
      const at::Tensor x = new_input(problem);
      const at::Tensor target = teacher.forward(x).detach();
      const at::Tensor loss = (contender.forward(x) - target).square().mean();
      contender.module->zero_grad();
      loss.backward();
      optimizer.step();
      losses.push_back(loss.item<double>());
      on_progress(++done / static_cast<double>(steps * std::ssize(contenders)));
    }
  }
  return curves;
}

}  // namespace headwise::bench
