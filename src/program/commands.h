// Each command adds itself to the program. Its callback throws on failure.
#pragma once

#include <CLI/CLI.hpp>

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

}  // namespace headwise::program
