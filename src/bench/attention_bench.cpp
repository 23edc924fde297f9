#include "bench/attention_bench.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include "ops/attention/options_as_tensors.h"
#include "os/memory.h"

namespace headwise::bench {
namespace {

using Tensors = std::vector<at::Tensor>;
/// Takes q, k, v and perhaps a bias.
using Attend = std::function<at::Tensor(const Tensors& inputs, double dropout)>;

/// The backward pass takes five matrix products to the forward's two.
constexpr double kBothOverForward = 3.5;

/// [B,heads,length,width] in the memory order that a module's projection gives.
at::Tensor projected(const AttentionCase& c, at::Device device, std::int64_t heads,
                     std::int64_t length, std::int64_t width) {
  return at::randn({c.batch, length, heads, width}, at::device(device).dtype(c.type))
      .transpose(1, 2);
}

AttentionOptions options_of(const AttentionCase& c, at::Device device) {
  const at::Tensor keys = at::arange(c.keys, device);
  AttentionOptions options;
  options.causal(c.causal);
  if (c.window > 0) {
    options.window(c.window);
  }
  if (c.softcap > 0) {
    options.softcap(c.softcap);
  }
  if (c.segments > 0) {
    options.segments(keys.floor_divide(c.segment_length()).repeat({c.batch, 1}));
  }
  if (c.padded) {
    Tensors rows;
    for (std::int64_t b = 0; b < c.batch; ++b) {
      rows.push_back(keys < c.real_keys(b));
    }
    options.key_mask(at::stack(rows));
  }
  return options;
}

AttentionOptions completed(AttentionOptions options, Backend backend, const Tensors& x,
                           double dropout) {
  return options.backend(backend).dropout(dropout).bias(x.size() > 3 ? x[3] : at::Tensor());
}

Attend ours(const AttentionOptions& options, Backend backend) {
  return [=](const Tensors& x, double dropout) {
    return attention(x[0], x[1], x[2], completed(options, backend, x, dropout));
  };
}

/// The peer in its best form: a flag where it has one, and otherwise a mask built beforehand.
Attend peer(const AttentionCase& c, const AttentionOptions& options, const Tensors& inputs) {
  const bool flag =
      c.causal && c.queries == c.keys && c.window == 0 && c.segments == 0 && !c.padded && !c.bias;
  const at::Tensor hidden =
      flag ? at::Tensor()
           : ops::hidden_keys(ops::checked_call("bench", inputs[0], inputs[1], inputs[2], options));
  std::optional<at::Tensor> mask;
  if (hidden.defined()) {
    mask = at::zeros(hidden.sizes(), inputs[0].options()).masked_fill_(hidden, ops::kMinusInfinity);
  }
  return [=](const Tensors& x, double dropout) {
    const auto terms = x.size() > 3 ? std::optional(mask ? *mask + x[3] : x[3]) : mask;
    return at::scaled_dot_product_attention(x[0], x[1], x[2], terms, dropout, flag, std::nullopt,
                                            /*enable_gqa=*/c.heads != c.kv_heads);
  };
}

/// The output, then the gradients if there is a `grad_out`.
Tensors run_pass(const Attend& attend, const Tensors& inputs, const at::Tensor& grad_out,
                 double dropout) {
  for (const at::Tensor& input : inputs) {
    input.set_requires_grad(grad_out.defined());
  }
  Tensors results{attend(inputs, dropout)};
  if (grad_out.defined()) {
    const Tensors grads = torch::autograd::grad(results, inputs, {grad_out});
    results.insert(results.end(), grads.begin(), grads.end());
  }
  return results;
}

class AttentionBench {
 public:
  AttentionBench(const AttentionCase& c, const BenchSettings& settings)
      : case_(c),
        settings_(settings),
        options_(options_of(c, settings.device)),
        inputs_{projected(c, settings.device, c.heads, c.queries, c.width),
                projected(c, settings.device, c.kv_heads, c.keys, c.width),
                projected(c, settings.device, c.kv_heads, c.keys, c.value_width)},
        grad_out_(projected(c, settings.device, c.heads, c.queries, c.value_width)),
        contenders_{ours(options_, settings.backend)} {
    if (c.bias) {
      inputs_.push_back(at::randn({1, c.heads, c.queries, c.keys}, inputs_[0].options()));
    }
    if (settings.peer) {
      contenders_.push_back(peer(c, options_, inputs_));
    }
  }

  AttentionResult run() {
    AttentionResult result{case_};
    if (settings_.peer) {
      result.error_ratio = check(case_.backward ? grad_out_ : at::Tensor());
    }
    result.forward = time({}, case_.forward_operations());
    if (case_.backward) {
      result.both = time(grad_out_, kBothOverForward * case_.forward_operations());
    }
    return result;
  }

 private:
  /// Without dropout, whose pattern the peer draws in its own way.
  double check(const at::Tensor& grad_out) const {
    Tensors wide;
    for (const at::Tensor& input : inputs_) {
      wide.push_back(input.detach().to(at::kDouble));
    }
    const Tensors exact = run_pass(ours(options_, Backend::Torch), wide,
                                   grad_out.defined() ? grad_out.to(at::kDouble) : grad_out, 0);
    const Tensors our_results = run_pass(contenders_[0], inputs_, grad_out, 0);
    const Tensors peer_results = run_pass(contenders_[1], inputs_, grad_out, 0);
    double worst = 0;
    for (std::size_t i = 0; i < exact.size(); ++i) {
      const Difference our_error = difference(our_results[i], exact[i]);
      TORCH_CHECK(our_error.largest <= rounding_tolerance(case_.type), "the ", case_.name,
                  " case disagrees with float64 by ", our_error.largest, " of its largest value");
      const double peer_error = difference(peer_results[i], exact[i]).rms;
      worst = peer_error > 0 ? std::max(worst, our_error.rms / peer_error) : worst;
    }
    return worst;
  }

  /// For the pass that ran last, since `Auto` looks at whether gradients are wanted.
  Backend chosen_backend() const {
    const AttentionOptions call = completed(options_, settings_.backend, inputs_, case_.dropout);
    return choose_backend(inputs_[0], inputs_[1], inputs_[2], call).backend;
  }

  PassResult time(const at::Tensor& grad_out, double operations) const {
    FreshValues fresh(std::max({inputs_[0].numel(), inputs_[1].numel(), inputs_[2].numel()}),
                      inputs_[0].options());
    const auto refill = [&] {
      std::for_each_n(inputs_.begin(), 3, [&](const at::Tensor& x) { fresh.fill(x); });
    };
    std::vector<Timed> timed;
    timed.reserve(contenders_.size() + 2);
    for (const Attend& attend : contenders_) {
      timed.push_back({refill, [&] { run_pass(attend, inputs_, grad_out, case_.dropout); }});
    }
    double ceiling_operations = 0;
    if (settings_.device.is_cpu()) {
      timed.push_back({[] {}, [&] { ceiling_operations = saturate_cpu(operations, case_.type); }});
    }
    const bool decodes = !grad_out.defined() && case_.queries * 8 <= case_.keys &&
                         case_.window == 0 && case_.segments == 0 && !case_.padded;
    if (settings_.device.is_cpu() && decodes) {
      timed.push_back({refill, [&] { read_once({inputs_[1], inputs_[2]}); }});
    }
    const std::vector<Timing> timings = time_in_turn(timed, settings_.device, settings_.seconds);

    std::optional<double> ceiling;
    if (settings_.device.is_cpu()) {
      const double of_arithmetic = ceiling_operations / timings[contenders_.size()].median;
      ceiling =
          std::min(of_arithmetic, decodes ? operations / timings.back().median : of_arithmetic) /
          1e6;
    }

    Tensors results;
    double bytes = peak_memory(settings_.device, [&] {
      results = run_pass(contenders_[0], inputs_, grad_out, case_.dropout);
    });
    for (const at::Tensor& result : results) {
      bytes -= static_cast<double>(result.nbytes());
    }
    return {chosen_backend(),
            timings[0],
            settings_.peer ? std::optional(timings[1]) : std::nullopt,
            operations,
            std::max(bytes, 0.0),
            ceiling};
  }

  AttentionCase case_;
  BenchSettings settings_;
  AttentionOptions options_;
  Tensors inputs_;
  at::Tensor grad_out_;
  std::vector<Attend> contenders_;
};

void check_case_fits(const AttentionCase& c, const BenchSettings& settings) {
  const auto product = [](auto... sizes) { return (static_cast<double>(sizes) * ...); };
  const double inputs = product(c.batch, c.width + c.value_width) *
                        (product(c.heads, c.queries) + product(c.kv_heads, c.keys));
  double floats =
      (settings.peer ? 10 : 3) * inputs + (c.bias ? product(2, c.heads, c.queries, c.keys) : 0);
  const bool peer_is_quadratic = c.dropout > 0 || c.bias || c.width != c.value_width;
  if ((settings.peer && peer_is_quadratic) || settings.backend == Backend::Reference) {
    floats += product(4, c.batch, c.heads, c.queries, c.keys);
  }
  os::check_fits_in_memory(
      floats * sizeof(float), "this case",
      settings.peer ? "; shrink it, or leave LibTorch out with --no-peer" : "");
}

}  // namespace

AttentionResult bench_attention(const AttentionCase& problem, const BenchSettings& settings) {
  const AttentionCase filled = problem.with_defaults();
  if (settings.device.is_cpu()) {
    check_case_fits(filled, settings);
  }
  return AttentionBench(filled, settings).run();
}

}  // namespace headwise::bench
