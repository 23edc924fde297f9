#pragma once

#include <string>
#include <vector>

#include "headwise/train/train_options.h"

namespace headwise::train {

/// Calls `add(name, field)` for each option. An enumeration's words follow, in its own order.
template <class Add>
void for_each_field(TrainOptions& train, const Add& add) {
  using Words = std::vector<std::string>;
  add("steps", train.steps);
  add("batch", train.batch);
  add("accumulation", train.accumulation);
  add("seed", train.seed);
  add("optimizer", train.optimizer, Words{"adamw", "muon"});
  add("learning_rate", train.learning_rate);
  add("beta1", train.beta1);
  add("beta2", train.beta2);
  add("muon_rate", train.muon_rate);
  add("muon_momentum", train.muon_momentum);
  add("weight_decay", train.weight_decay);
  add("clip", train.clip);
  add("warmup", train.warmup);
  add("decay", train.decay, Words{"cosine", "linear", "none"});
  add("decay_share", train.decay_share);
  add("final_share", train.final_share);
  add("eval_every", train.eval_every);
  add("eval_sequences", train.eval_sequences);
}

}  // namespace headwise::train
