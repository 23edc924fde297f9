#include "program/flags.h"

#include <ATen/Parallel.h>

#include <array>
#include <charconv>
#include <cmath>

#include "gpu/runtime.h"
#include "headwise/train/device.h"
#include "kernel/cpu/machine.h"

namespace headwise::program {
namespace {

constexpr std::array kTypes{c10::kFloat, c10::kDouble, c10::kBFloat16, c10::kHalf};

/// Whether all of `text` is a decimal number that fits in `value`.
template <class Number>
bool read_number(const std::string& text, Number& value) {
  const auto read = std::from_chars(text.data(), text.data() + text.size(), value);
  return read.ec == std::errc() && read.ptr == text.data() + text.size();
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

Backend use_backend(Transformer model, Backend backend) {
  model->set_backend(backend);
  const at::Tensor like = model->parameters().front();
  return choose_backend(like, like, like, AttentionOptions().backend(backend)).backend;
}

CLI::Option* add_count(CLI::App& parser, const std::string& name, std::int64_t& value,
                       const std::string& help, std::int64_t least, std::int64_t most) {
  const auto set = [=, &value](const std::string& text) {
    TORCH_CHECK(read_number(text, value) && value >= least && value <= most, name,
                " must be a whole number from ", least, " to ", most, ", but is '", text, "'");
  };
  return parser.add_option_function<std::string>(name, set, help)
      ->type_name("N")
      ->default_str(value >= least ? std::to_string(value) : "");
}

CLI::Option* add_amount(CLI::App& parser, const std::string& name, double& value,
                        const std::string& help) {
  const auto set = [=, &value](const std::string& text) {
    TORCH_CHECK(read_number(text, value) && value >= 0 && std::isfinite(value), name,
                " must be a number, 0 or more, but is '", text, "'");
  };
  return parser.add_option_function<std::string>(name, set, help)
      ->type_name("X")
      ->default_str(value >= 0 ? c10::str(value) : "");
}

std::vector<std::string> type_names() { return {"float32", "float64", "bfloat16", "float16"}; }

c10::ScalarType parse_type(const std::string& name) {
  const std::vector<std::string> names = type_names();
  return kTypes.at(std::find(names.begin(), names.end(), name) - names.begin());
}

std::string type_name(c10::ScalarType type) {
  return type_names().at(std::find(kTypes.begin(), kTypes.end(), type) - kTypes.begin());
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
