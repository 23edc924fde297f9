#include "bench/tuning.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/utils.h>

#include "bench/measure.h"
#include "headwise/ops/attention/patterns.h"

namespace headwise::bench {
namespace {

/// A call on the CPU, with the options that `name` lists. Two heads share their keys, and it is
/// long enough for a second block, for tiles that need no mask, and for a last one that is not
/// full. A "short" call and a "long" one have other backward passes.
ops::Call call_to_check(at::ScalarType type, std::int64_t width, std::string_view name) {
  const auto random = [&](at::IntArrayRef sizes) { return at::randn(sizes).to(type); };
  const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
  const std::int64_t unless_short = has("long") ? 270 : 170;
  const std::int64_t length = has("short") ? 50 : unless_short;
  const at::Tensor places = at::arange(length).unsqueeze(0);
  AttentionOptions options;
  options.causal(has("causal")).dropout(has("dropout") ? 0.2 : 0);
  if (has("padding")) {
    options.key_mask((places < 160) & (places != 140)).segments((places > 150).to(at::kLong));
    options.window(140);
  }
  if (has("bias")) {
    options.bias(at::randn({length, length})).mask(at::rand({length, length}) > 0.1);
    options.alibi(at::rand({2}) / 50).softcap(5).sinks(at::randn({2}) + 3);
  }
  if (has("ranges")) {
    options.key_ranges(prefix_lm_ranges(length, at::tensor(70)));
  }
  if (has("relative")) {
    options.relative_bias(at::randn({2, 41}));
  }
  const at::Tensor q = random({1, 2, length, width});
  const at::Tensor k = random({1, 1, length, width});
  ops::Call call = ops::checked_call("tune", q, k, random(k.sizes()), options);
  if (has("log-sum-exp")) {
    call.features.add(ops::Feature::Lse);
  }
  call.seed = at::randint(INT64_MAX, {}, at::kLong);
  return call;
}

/// The output, and then a gradient for each trainable, if the call has it.
std::vector<at::Tensor> results_on(Backend backend, at::Device device, const ops::Call& on_the_cpu,
                                   const at::Tensor& grad_out) {
  ops::Call call = on_the_cpu;
  std::vector<at::Tensor> inputs;
  ops::Wanted given{};
  for (std::size_t i = 0; i < ops::kCallTensors.size(); ++i) {
    at::Tensor& x = call.*ops::kCallTensors[i];
    x = x.defined() ? x.to(device) : x;
    if (x.defined() && i < ops::kTrainables) {
      x = inputs.emplace_back((device.is_cpu() ? x.to(at::kDouble) : x).requires_grad_());
      given.at(i) = true;
    }
  }
  const at::Tensor out = ops::entry_of(backend).run(call);
  const ops::Trainables gradients =
      ops::spread(torch::autograd::grad({out}, inputs, {grad_out.to(out)}), given);
  std::vector<at::Tensor> results{out.detach()};
  results.insert(results.end(), gradients.begin(), gradients.end());
  return results;
}

void check_call(const ops::Call& call, at::Device device) {
  constexpr std::array kResults{"the output",
                                "the gradient of q",
                                "the gradient of k",
                                "the gradient of v",
                                "the bias's gradient",
                                "the sinks' gradient",
                                "the relative bias's gradient"};
  const at::Tensor grad_out =
      at::randn({1, call.heads(), call.queries(), ops::fixed(call.result_width())})
          .to(call.q.dtype());
  const auto exact = results_on(Backend::Reference, at::kCPU, call, grad_out);
  const auto found = results_on(Backend::Flash, device, call, grad_out);
  for (std::size_t i = 0; i < exact.size(); ++i) {
    if (exact[i].defined()) {
      require_right(kResults.at(i), found[i], exact[i], call.q.scalar_type());
    }
  }
}

}  // namespace

void check_cuda_kernel(c10::Device device, const std::function<void(const std::string&)>& begin) {
  torch::manual_seed(0);
  for (const at::ScalarType type : {at::kBFloat16, at::kHalf}) {
    for (const std::int64_t width : ops::kProfiledWidths) {
      for (const char* options :
           {"long, causal", "short", "padding, segments and a window", "causal, dropout",
            "long, causal, dropout", "short, dropout", "ranges and the log-sum-exp",
            "ranges and a relative table", "dropout, padding, bias and all other options"}) {
        begin(c10::str(type, " at width ", width, " (", options, ")"));
        check_call(call_to_check(type, width, options), device);
      }
    }
  }
}

std::vector<ops::ProfileRow> time_grid(at::Device device,
                                       const std::function<void(const std::string&)>& begin) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(45);
  std::vector<ops::ProfileRow> rows;
  for (const std::int64_t length : ops::kProfiledLengths) {
    for (const std::int64_t width : ops::kProfiledWidths) {
      for (std::size_t kind = 0;
           kind < ops::kCallKinds.size() && std::chrono::steady_clock::now() < deadline; ++kind) {
        const ops::ProfileCell cell{static_cast<ops::CallKind>(kind), width, length};
        begin(c10::str(cell.kind_name(), " calls of length ", length, " and width ", width));
        rows.push_back(time_row(cell, device));
      }
    }
  }
  return rows;
}

}  // namespace headwise::bench
