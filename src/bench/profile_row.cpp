#include "bench/attention_bench.h"
#include "bench/layer_tuning.h"
#include "bench/tuning.h"

namespace headwise::bench {

ops::ProfileRow time_row(const ops::ProfileCell& cell, at::Device device) {
  using enum ops::CallKind;
  const AttentionCase problem{.batch = std::clamp<std::int64_t>(4096 / cell.length, 2, 16),
                              .heads = 8,
                              .queries = cell.length,
                              .width = cell.width,
                              .causal = cell.kind != Padded && cell.kind != Bias,
                              .window = cell.kind == Window ? cell.length / 4 : 0,
                              .segments = cell.kind == Packed ? 4 : 0,
                              .padded = cell.kind == Padded,
                              .bias = cell.kind == Bias,
                              .dropout = cell.kind == Dropout ? 0.1 : 0,
                              .type = at::kBFloat16,
                              .softcap = cell.kind == Softcap ? 30.0 : 0};
  const auto times_on = [&](Backend backend) {
    const AttentionResult result =
        bench_attention(problem, {device, backend, /*seconds=*/0, /*peer=*/false});
    return std::pair{result.forward.ours.median, result.both.value_or(PassResult()).ours.median};
  };
  const auto [flash_forward, flash_both] = times_on(Backend::Flash);
  const auto [torch_forward, torch_both] = times_on(Backend::Torch);
  return {cell, {flash_forward, torch_forward}, {flash_both, torch_both}};
}

ops::LayerRow time_layer(ops::GpuLayer layer, at::Device device) {
  return time_both_ways(layer, device, /*sequences=*/468);
}

}  // namespace headwise::bench
