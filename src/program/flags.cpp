#include "program/flags.h"

#include <ATen/Parallel.h>

#include <array>
#include <cfloat>
#include <charconv>

#include "gpu/runtime.h"
#include "headwise/train/device.h"
#include "kernel/cpu/machine.h"
#include "model/stack.h"

namespace headwise::program {
namespace {

constexpr std::array kTypes{c10::kFloat, c10::kDouble, c10::kBFloat16, c10::kHalf};

/// CLI11's own reader would take 010 for an octal number. `rule` completes "must be ...".
template <class Number>
CLI::Option* add_decimal(CLI::App& parser, const std::string& name, Number& value,
                         const std::string& help, Number least, Number most,
                         const std::string& rule) {
  const auto set = [=, &value](const std::string& text) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    TORCH_CHECK(error == std::errc() && *end == '\0' && value >= least && value <= most, name,
                " must be ", rule, ", but is '", text, "'");
  };
  return parser.add_option_function<std::string>(name, set, help)
      ->type_name(std::is_integral_v<Number> ? "N" : "X")
      ->default_str(value >= least ? c10::str(value) : "");
}

}  // namespace

void MachineFlags::declare(CLI::App& parser) {
  parser.add_option("--device", device_, "auto, cpu, cuda or cuda:N")->capture_default_str();
  add_count(parser, "--threads", threads_, "CPU threads; by default, one for each core", 1, 1024);
}

c10::Device MachineFlags::apply() const {
  if (threads_ > 0) {
    at::set_num_threads(static_cast<int>(threads_));
  }
  return select_device(device_);
}

void add_backend(CLI::App& parser, Backend& backend) {
  const auto set = [&backend](const std::string& name) { backend = parse_backend(name); };
  parser.add_option_function<std::string>("--backend", set, "auto, reference, flash or torch")
      ->default_str("auto");
}

Backend use_backend(Transformer model, Backend backend, c10::ScalarType type, std::int64_t length,
                    bool padded) {
  model->set_backend(backend);
  const TransformerOptions& options = model->options;
  const at::Tensor like = model->parameters().front();
  const at::Tensor x =
      like.new_empty({1, options.heads, length, options.width_of_a_head()}, type).requires_grad_();
  AttentionOptions call = model::self_attention_call(options, x.device());
  call.key_mask(padded ? like.new_ones({1, length}, at::kBool) : at::Tensor());
  return choose_backend(x, x, x, call.dropout(options.dropout).backend(backend)).backend;
}

CLI::Option* add_count(CLI::App& parser, const std::string& name, std::int64_t& value,
                       const std::string& help, std::int64_t least, std::int64_t most) {
  return add_decimal(parser, name, value, help, least, most,
                     c10::str("a whole number from ", least, " to ", most));
}

CLI::Option* add_amount(CLI::App& parser, const std::string& name, double& value,
                        const std::string& help) {
  return add_decimal(parser, name, value, help, 0.0, DBL_MAX, "a number, 0 or more");
}

std::vector<std::string> type_names() { return {"float32", "float64", "bfloat16", "float16"}; }

c10::ScalarType parse_type(const std::string& name) {
  const std::vector<std::string> names = type_names();
  return kTypes.at(std::ranges::find(names, name) - names.begin());
}

std::string type_name(c10::ScalarType type) {
  return type_names().at(std::ranges::find(kTypes, type) - kTypes.begin());
}

std::string describe(c10::Device device) {
  if (!device.is_cpu()) {
    return c10::str(device, " (", gpu::properties(device).name, ")");
  }
  const std::string_view target = kernel::simd_target();
  const int threads = at::get_num_threads();
  return c10::str("cpu (", target.starts_with("AVX3") ? "AVX-512" : target, ", ", threads,
                  threads == 1 ? " thread)" : " threads)");
}

}  // namespace headwise::program
