#pragma once

#include "headwise/train/language_model.h"
#include "tasks/rows/row_model.h"

namespace headwise::program {

/// W_Q, W_K, W_V and W_O: for each, those of all layers in one flat tensor.
std::vector<at::Tensor> attention_matrices(const Transformer& transformer);

/// What a finished run prints: its scores, how far the four matrices moved, and a sample.
void print_run_summary(const LanguageModel& model, const Dataset& data, const StepReport& last,
                       const std::vector<at::Tensor>& initial_matrices);

/// The same for a model of a table: its scores, and its answers to a few held-out rows.
void print_run_summary(const tasks::RowModel& model, const tasks::Table& held_out,
                       const StepReport& last);

/// The parameters, tokens and rows of a plan that has its network.
std::string sizes_of(const tasks::RowPlan& plan);

}  // namespace headwise::program
