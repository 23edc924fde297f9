#pragma once

#include <cstdint>

namespace headwise {

enum class OptimizerKind : std::uint8_t { AdamW, Muon };
enum class Decay : std::uint8_t { Cosine, Linear, None };

/// The `train` part of a recipe; docs/recipes.md describes each field.
struct TrainOptions {
  std::int64_t steps = 2000;
  std::int64_t batch = 12;
  std::int64_t accumulation = 1;
  std::int64_t seed = 1;

  OptimizerKind optimizer = OptimizerKind::AdamW;
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double muon_rate = 0.02;
  double muon_momentum = 0.95;
  double weight_decay = 0.1;
  double clip = 1;  ///< 0: none.

  std::int64_t warmup = 100;
  Decay decay = Decay::Cosine;
  double decay_share = 1;
  double final_share = 0.1;

  std::int64_t eval_every = 250;  ///< 0: only at the end.
  std::int64_t eval_sequences = 256;

  /// Throws c10::Error, naming the field, if one is out of range.
  void check() const;

  /// The share of the full learning rate that the step after `steps_done` uses.
  double schedule(std::int64_t steps_done) const;
};

}  // namespace headwise
