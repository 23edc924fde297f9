// The flags that several commands share.
#pragma once

#include <CLI/CLI.hpp>

#include "experiments/data_source.h"
#include "train/precision.h"

namespace headwise::program {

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

/// The folder of a model, with `--device`, `--threads` and `--backend`.
struct ModelFlags {
  void declare(CLI::App& parser);
  LanguageModel open() const;

  std::string directory;
  MachineFlags machine;
  Backend backend = Backend::Auto;
};

/// `--text`, `--data`, and the flags that say how to read them.
void add_data_flags(CLI::App& parser, experiments::DataFiles& files);

/// `--separator`, which names one of the `separators`.
CLI::Option* add_separator(CLI::App& parser, char& separator, std::string_view separators);

/// `--dtype`.
CLI::Option* add_type(CLI::App& parser, std::string& name, const std::string& help);

/// `--NAME` and `--no-NAME`.
CLI::Option* add_switch(CLI::App& parser, const std::string& name, std::optional<bool>& value,
                        const std::string& help);

/// Throws, naming `what`, unless `text` is a decimal whole number in that range.
std::int64_t count_in(const std::string& what, const std::string& text, std::int64_t least = 1,
                      std::int64_t most = INT32_MAX);

/// A flag for a decimal whole number from `least` up. A default in that range is shown.
CLI::Option* add_count(CLI::App& parser, const std::string& name, std::int64_t& value,
                       const std::string& help, std::int64_t least = 1,
                       std::int64_t most = INT32_MAX);

/// A flag for a finite number from 0 up.
CLI::Option* add_amount(CLI::App& parser, const std::string& name, double& value,
                        const std::string& help);

/// Throws if `path` is one of the `inputs`, cannot be written, or has the extension of a format
/// other than `format`, such as "svg". An empty path is no output.
void check_output(const std::filesystem::path& path, const std::string& format,
                  const std::vector<std::string>& inputs = {});

/// Prints each line with no control code left to act on the terminal.
experiments::Say say_on(std::ostream& stream);

/// Such as "cpu (AVX-512, 2 threads)" or "cuda:0 (NVIDIA H100 PCIe)".
std::string describe(c10::Device device);

}  // namespace headwise::program
