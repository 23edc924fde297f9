// Cuts a problem into tasks that never write to the same memory at the same time.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "kernel/cpu/attention/attention.h"
#include "kernel/cpu/attention/tasks.h"

namespace headwise::kernel {
namespace {

/// A share of fewer keys costs more to set up and merge than it saves.
constexpr std::int64_t kLeastKeysPerSplit = 4 * kBlockKeys;

/// Rows for each of at least `panels` equal panels: whole tiles, and about `most_rows` at most.
std::int64_t panel_rows(const Problem& problem, std::int64_t most_rows, std::int64_t panels) {
  const std::int64_t tiles = divide_up(problem.group_rows(), kTileRows);
  // Two tiles pay for a block's copy, and more than eight leave the cache no room to fetch ahead.
  const std::int64_t most_tiles = std::clamp<std::int64_t>(most_rows / kTileRows, 2, 8);
  return divide_up(tiles, std::max(panels, divide_up(tiles, most_tiles))) * kTileRows;
}

/// A head's panels, as a run for each worker. Under a causal mask the later panels are the
/// longer ones, so each run gets its share of those, and takes them first.
std::vector<std::int64_t> panel_order(std::int64_t panels, std::int64_t workers) {
  std::vector<std::int64_t> order;
  for (std::int64_t worker = 0; worker < workers; ++worker) {
    for (std::int64_t panel = panels - 1 - worker; panel >= 0; panel -= workers) {
      order.push_back(panel);
    }
  }
  return order;
}

/// Into how many parts to cut each of `tasks` equal tasks so that no worker is left idle.
std::int64_t parts_to_fill(std::int64_t tasks, std::int64_t workers, std::int64_t most) {
  if (tasks >= kTasksPerWorker * workers) {
    return 1;
  }
  return std::max<std::int64_t>(std::min(workers / std::gcd(tasks, workers), most), 1);
}

/// The results of attention over separate ranges of keys, and their exact combination.
class SplitResults {
 public:
  SplitResults(const Problem& problem, std::int64_t splits)
      : problem_(problem),
        splits_(splits),
        rows_(problem.batch * problem.heads * problem.queries),
        outputs_(splits * rows_ * problem.value_width),
        normalizers_(splits * rows_) {}

  ForwardResult part(std::int64_t split) {
    const std::int64_t width = problem_.value_width;
    const std::int64_t head = problem_.queries * width;
    return {{&outputs_[split * rows_ * width], {problem_.heads * head, head, width, 1}},
            &normalizers_[split * rows_]};
  }

  void merge_into(const ForwardResult& result) const {
    for (std::int64_t row = 0; row < rows_; ++row) {
      const std::int64_t head = row / problem_.queries;
      result.normalizers[row] = merge_row(
          row, result.out.at(head / problem_.heads, head % problem_.heads, row % problem_.queries));
    }
  }

 private:
  Normalizer merge_row(std::int64_t row, float* out) const {
    const std::int64_t width = problem_.value_width;
    Normalizer total{-std::numeric_limits<float>::infinity(), 0};
    for (std::int64_t split = 0; split < splits_; ++split) {
      total.max = std::max(total.max, normalizers_[split * rows_ + row].max);
    }
    std::fill_n(out, width, 0.0F);
    for (std::int64_t index = row; index < splits_ * rows_; index += rows_) {
      const auto [max, sum] = normalizers_[index];
      const float weight = max == total.max ? sum : sum * std::exp(max - total.max);
      total.sum += weight;
      for (std::int64_t c = 0; c < width; ++c) {
        out[c] += weight * outputs_[index * width + c];
      }
    }
    if (total.sum != 0) {
      std::for_each(out, out + width, [&](float& value) { value /= total.sum; });
    }
    return total;
  }

  const Problem& problem_;
  std::int64_t splits_;
  std::int64_t rows_;
  std::vector<float> outputs_;
  std::vector<Normalizer> normalizers_;
};

/// Whether to put a head in each vector lane. That gains more the smaller the heads are, about as
/// the square root, until they fill the L2 cache; and it loses by the lanes that are left idle.
bool has_small_heads(const Problem& problem, const Workers& workers) {
  const std::int64_t lanes = vector_lanes();
  const std::int64_t rows = problem.group_rows();
  const bool decodes = has_few_rows(problem) && problem.keys > rows * lanes;
  const std::int64_t kv_heads = problem.batch * problem.kv_heads;
  const double idle_factor = static_cast<double>(round_up(kv_heads, lanes * workers.count)) /
                             static_cast<double>(kv_heads);
  const double floats_of_a_head = static_cast<double>(rows + problem.keys) *
                                      static_cast<double>(problem.key_width + problem.value_width) +
                                  2 * static_cast<double>(rows) * static_cast<double>(problem.keys);
  return problem.features.are_within({Feature::KeyMask, Feature::Dropout}) && !decodes &&
         floats_of_a_head * static_cast<double>(lanes) * idle_factor * idle_factor <=
             static_cast<double>(l2_floats());
}

template <class Task>
void run_in_lanes(const Problem& problem, const Workers& workers, const Task& task) {
  const std::int64_t kv_heads = problem.batch * problem.kv_heads;
  const std::int64_t lanes = vector_lanes();
  workers.run(divide_up(kv_heads, lanes),
              [&](std::int64_t index) { task(nth_range(index, lanes, kv_heads)); });
}

/// The keys that `causal` and `window` leave to any query.
Range keys_in_reach(const Problem& problem) {
  const Range rows{0, problem.group_rows()};
  return Panel::of_head(problem, 0, rows).reach_of(rows);
}

std::int64_t most_splits(const Problem& problem) {
  return std::max<std::int64_t>(keys_in_reach(problem).size() / kLeastKeysPerSplit, 1);
}

/// Calls `run(task, keys, result)` for each of `tasks`. Where those are too few to go round, the
/// workers share out the keys too.
template <class Run>
void run_over_keys(const Problem& problem, std::int64_t tasks, const ForwardResult& result,
                   const Workers& workers, const Run& run) {
  const std::int64_t splits = parts_to_fill(tasks, workers.count, most_splits(problem));
  if (splits == 1) {
    return workers.run(tasks, [&](std::int64_t task) { run(task, {0, problem.keys}, result); });
  }
  SplitResults parts(problem, splits);
  const auto edge = [keys = keys_in_reach(problem), splits](std::int64_t split) {
    return split == 0 ? 0 : keys.begin + keys.size() * split / splits;
  };
  workers.run(tasks * splits, [&](std::int64_t index) {
    const std::int64_t split = index % splits;
    run(index / splits, {edge(split), edge(split + 1)}, parts.part(split));
  });
  parts.merge_into(result);
}

/// Where a token's heads lie side by side, a task takes as many as leave every worker one.
void forward_few_rows(const Problem& problem, const ForwardResult& result, const Workers& workers) {
  constexpr std::int64_t kMostRows = 256;  // of a task, whose sums should stay in the cache
  const bool go_together = problem.k.strides.head < problem.k.strides.row &&
                           problem.mask.strides.head == 0 && problem.key_ranges.strides.head == 0;
  const std::int64_t least_parts =
      std::max(divide_up(workers.count, problem.batch * most_splits(problem)),
               divide_up(problem.heads * problem.queries, kMostRows));
  const std::int64_t parts =
      go_together ? std::min(least_parts, problem.kv_heads) : problem.kv_heads;
  run_over_keys(problem, problem.batch * parts, result, workers,
                [&](std::int64_t task, Range keys, const ForwardResult& own) {
                  run_few_rows(
                      problem,
                      {task / parts, nth_part(task % parts, parts, problem.kv_heads), keys}, own);
                });
}

}  // namespace

void forward(const Problem& problem, const ForwardResult& result, const Workers& workers) {
  if (has_small_heads(problem, workers)) {
    return run_in_lanes(problem, workers,
                        [&](Range kv_heads) { run_small_forward(problem, kv_heads, result); });
  }
  if (has_few_rows(problem)) {
    return forward_few_rows(problem, result, workers);
  }
  const std::int64_t groups = problem.batch * problem.kv_heads;
  const std::int64_t wanted = workers.count == 1 ? 1 : kTasksPerWorker * workers.count;
  const std::int64_t most_rows = l2_floats() / 2 / (problem.key_width + problem.value_width);
  const std::int64_t rows = panel_rows(problem, most_rows, divide_up(wanted, groups));
  const std::int64_t panels = divide_up(problem.group_rows(), rows);
  const std::vector<std::int64_t> order = panel_order(panels, workers.count);
  const auto panel_of = [&](std::int64_t task) {
    return Panel::of_head(problem, task / panels,
                          nth_range(order[task % panels], rows, problem.group_rows()));
  };
  run_over_keys(problem, groups * panels, result, workers,
                [&](std::int64_t task, Range keys, const ForwardResult& own) {
                  run_forward(panel_of(task), panel_of(task + 1), keys, own);
                });
}

void backward(const Problem& problem, const BackwardInputs& inputs, const Gradients& gradients,
              const Workers& workers) {
  if (has_small_heads(problem, workers)) {
    return run_in_lanes(problem, workers, [&](Range kv_heads) {
      run_small_backward(problem, kv_heads, inputs.grad_out, gradients);
    });
  }
  // Batches or heads that add to the same elements of the bias gradient stay on one worker.
  const Output& bias = gradients.bias;
  const std::int64_t batches_each = bias && bias.strides.batch == 0 ? problem.batch : 1;
  const std::int64_t heads_each = bias && bias.strides.head == 0 ? problem.kv_heads : 1;
  const std::int64_t head_units = problem.kv_heads / heads_each;
  const std::int64_t units = problem.batch / batches_each * head_units;

  // With too few units to go round, each is cut into parts x parts cells of panels and key
  // blocks. The cells of one round share no panel and no block, so they need no lock and no
  // private copy of a gradient, and the order of the additions is fixed.
  const bool keys_share_bias = bias && bias.strides.column == 0;
  const std::int64_t most_parts =
      keys_share_bias ? 1 : std::min(problem.group_rows() / kTileRows, problem.keys / kBlockKeys);
  const std::int64_t parts = parts_to_fill(units, workers.count, most_parts);
  // A row's Q and dO both ways and its dQ, and the next panel's Q, dO and output.
  const std::int64_t floats_per_row = 5 * problem.key_width + 4 * problem.value_width;
  std::int64_t rows = panel_rows(problem, l2_floats() / floats_per_row, 1);
  // Whole turns of dealing make the shares equal.
  while (parts > 1 && rows > kTileRows &&
         divide_up(problem.group_rows(), rows) % (2 * parts) != 0) {
    rows -= kTileRows;
  }

  // Each sequence and part has sums of its own for the gradient of `relative_bias`.
  const std::int64_t table =
      gradients.relative_bias != nullptr ? problem.heads * problem.relative_bias.entries : 0;
  std::vector<double> tables(problem.batch * parts * table);

  for (std::int64_t round = 0; round < parts; ++round) {
    workers.run(units * parts, [&](std::int64_t index) {
      const std::int64_t unit = index / parts;
      const std::int64_t part = index % parts;
      for (std::int64_t i = 0; i < batches_each * heads_each; ++i) {
        const std::int64_t batch = unit / head_units + i / heads_each;
        const BackwardTask task{
            .batch = batch,
            .kv_head = unit % head_units + i % heads_each,
            .panel_rows = rows,
            .panels = {part, parts},
            .blocks = {(part + round) % parts, parts},
            .first = round == 0,
            .grad_relative_bias = table > 0 ? &tables[(batch * parts + part) * table] : nullptr};
        run_backward(problem, task, inputs, gradients);
      }
    });
  }
  for (std::int64_t i = std::ssize(tables) - 1; i >= table; --i) {
    tables[i - table] += tables[i];
  }
  std::copy_n(tables.begin(), table, gradients.relative_bias);
}

}  // namespace headwise::kernel
