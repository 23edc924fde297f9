// Each command adds itself to the program. Its callback throws on failure.
#pragma once

#include <CLI/CLI.hpp>
#include <c10/core/Device.h>

namespace headwise::program {

void add_train_command(CLI::App& app);
void add_sweep_command(CLI::App& app);
void add_eval_command(CLI::App& app);
void add_generate_command(CLI::App& app);
void add_export_command(CLI::App& app);
void add_attend_command(CLI::App& app);
void add_inspect_command(CLI::App& app);
void add_compare_command(CLI::App& app);
void add_bench_command(CLI::App& app);
void add_tune_command(CLI::App& app);

/// Tunes a GPU that could run the kernel and has no profile. It prints what goes wrong, and goes
/// on.
void tune_if_new(c10::Device device);

}  // namespace headwise::program
