// The flags that several commands share.
#pragma once

#include <CLI/CLI.hpp>
#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <memory>
#include <string>
#include <vector>

#include "headwise/model/transformer.h"

namespace headwise::program {

/// Adds a command whose `Command` object declares its flags and then runs.
template <class Command>
void add_command(CLI::App& app, const char* name, const char* summary, const char* examples) {
  CLI::App* parser = app.add_subcommand(name, summary);
  parser->footer(std::string("Examples:\n") + examples);
  auto command = std::make_shared<Command>();
  command->declare(*parser);
  parser->callback([command] { command->run(); });
}

/// `--device` and `--threads`.
class MachineFlags {
 public:
  void declare(CLI::App& parser);
  /// Sets LibTorch's thread count, and returns the device.
  c10::Device apply() const;

 private:
  std::string device_ = "auto";
  std::int64_t threads_ = 0;
};

/// `--backend`.
void add_backend(CLI::App& parser, Backend& backend);

/// Gives the model, already on its device, the backend. Returns the one that will train it in
/// `type` on sequences of `length` tokens, perhaps `padded`, and throws if it cannot.
Backend use_backend(Transformer model, Backend backend, c10::ScalarType type = c10::kFloat,
                    std::int64_t length = 1, bool padded = false);

/// A flag for a decimal whole number from `least` up. A default in that range is shown.
CLI::Option* add_count(CLI::App& parser, const std::string& name, std::int64_t& value,
                       const std::string& help, std::int64_t least = 1,
                       std::int64_t most = INT32_MAX);

/// A flag for a finite number from 0 up.
CLI::Option* add_amount(CLI::App& parser, const std::string& name, double& value,
                        const std::string& help);

/// "float32", "float64", "bfloat16" and "float16".
std::vector<std::string> type_names();
c10::ScalarType parse_type(const std::string& name);
std::string type_name(c10::ScalarType type);

/// Such as "cpu (AVX-512, 2 threads)" or "cuda:0 (NVIDIA H100 PCIe)".
std::string describe(c10::Device device);

}  // namespace headwise::program
