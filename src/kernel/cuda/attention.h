// Attention on a GPU's tensor cores, in memory linear in the length. docs/cuda-kernel.md describes
// the method. Every pointer here is to the memory of the current device.
#pragma once

#include "kernel/cuda/rows.h"
#include "kernel/problem.h"

namespace headwise::kernel::cuda {

constexpr int kLeastCapability = 80;
/// Only this one has the products of group_primitives.h.
constexpr int kHopper = 90;
constexpr std::int64_t kWidestHead = 128;
/// Of queries or of keys. A thread counts them in 32 bits, which saves it many registers.
constexpr std::int64_t kMostTokens = std::int64_t{1} << 30;

/// The options that a variant takes.
enum class Options : std::uint8_t {
  Plain,    // a positive scale, `causal`, `window`, `key_mask`, segments and `key_ranges`
  Dropout,  // those, and always dropout
  All,
};

/// Only `Options::All` scales scores before their maximum, so the others need an ordinary scale.
inline Options options_of(const Problem& p) {
  if (p.scale < 0x1p-64F || p.scale > 0x1p64F ||
      !p.features.are_within({Feature::KeyMask, Feature::Segments, Feature::QuerySegments,
                              Feature::KeyRanges, Feature::Dropout, Feature::Lse})) {
    return Options::All;
  }
  return p.dropout ? Options::Dropout : Options::Plain;
}

/// What a `Normalizer`'s maximum must be multiplied by to be a score.
inline float scale_of_maxima(const Problem& p) {
  return options_of(p) == Options::All ? 1 : p.scale;
}

/// The shape of the table in which range_tiles.h notes each square of queries and keys.
struct RangeTiles {
  static constexpr std::int64_t kSide = 64;

  constexpr explicit RangeTiles(const Problem& p)
      : batch(p.key_ranges.strides.batch == 0 ? 1 : p.batch),
        heads(p.key_ranges.strides.head == 0 ? 1 : p.heads),
        of_queries(divide_up(p.queries, kSide)),
        of_keys(divide_up(p.keys, kSide)) {}

  constexpr std::int64_t rows() const { return batch * heads * of_queries; }
  constexpr std::int64_t size() const { return rows() * of_keys; }
  constexpr std::int64_t index(std::int64_t b, std::int64_t h, std::int64_t row,
                               std::int64_t column) const {
    return (((batch == 1 ? 0 : b) * heads + (heads == 1 ? 0 : h)) * of_queries + row) * of_keys +
           column;
  }

  std::int64_t batch;
  std::int64_t heads;
  std::int64_t of_queries;
  std::int64_t of_keys;
};

/// What the backward pass needs to know of a query: weight = exp(score - max) / 2^log_sum.
struct alignas(16) QueryTerms {
  float max = 0;
  float log_sum = 0;
  float delta = 0;  // (output . its gradient - the log-sum-exp's gradient) / dropout's scale
  std::uint32_t dropout_code = 0;
};

struct Arguments {
  Problem problem;                     // in bfloat16 or float16
  const std::int64_t* seed = nullptr;  // of dropout; the host never reads it
  Rows out;                            // [B,H,L,Dv]; the backward pass reads it
  Normalizer* normalizers = nullptr;   // [B,H,L]; the same
  int capability = kLeastCapability;   // of the GPU, which chooses among the variants
  Visibility* range_tiles = nullptr;   // with `key_ranges`: room for a table of `RangeTiles`

  // For the backward pass.
  Input grad_out;
  const float* grad_lse = nullptr;  // optional; [B,H,L]
  Rows grad_q;
  Rows grad_k;
  Rows grad_v;
  Output grad_bias;                     // optional; zeroed by the caller; summed along zero strides
  float* grad_sinks = nullptr;          // optional; [B,H,L], for the caller to sum over B and L
  float* grad_relative_bias = nullptr;  // optional; zeroed by the caller; shaped like the table
  QueryTerms* scratch = nullptr;        // [B,H,L]
};

/// False where nvcc has not compiled the kernel; the passes then throw.
bool is_built();

/// These queue their work on a `cudaStream_t`, and throw std::runtime_error if a launch fails.
void forward(const Arguments& arguments, void* stream);
void backward(const Arguments& arguments, void* stream);

}  // namespace headwise::kernel::cuda
