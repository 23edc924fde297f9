#include "headwise/recipe/train_options.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <cmath>
#include <numbers>

namespace headwise {

void TrainOptions::check() const {
  const auto require = [](bool holds, const char* name, const char* rule, auto value) {
    TORCH_CHECK(holds, "train.", name, " must be ", rule, ", but is ", value);
  };
  for (const auto& [name, count] : {std::pair{"steps", steps},
                                    {"batch", batch},
                                    {"accumulation", accumulation},
                                    {"eval_sequences", eval_sequences}}) {
    require(count >= 1 && count <= INT32_MAX, name, "from 1 to 2147483647", count);
  }
  for (const auto& [name, count] :
       {std::pair{"seed", seed}, {"warmup", warmup}, {"eval_every", eval_every}}) {
    require(count >= 0, name, "0 or more", count);
  }
  for (const auto& [name, size] : {std::pair{"learning_rate", learning_rate},
                                   {"muon_rate", muon_rate},
                                   {"weight_decay", weight_decay},
                                   {"clip", clip}}) {
    require(size >= 0 && size <= 1e38, name, "from 0 to 1e38", size);
  }
  for (const auto& [name, rate] :
       {std::pair{"beta1", beta1}, {"beta2", beta2}, {"muon_momentum", muon_momentum}}) {
    require(rate >= 0 && rate < 1, name, "in [0, 1)", rate);
  }
  require(decay_share > 0 && decay_share <= 1, "decay_share", "in (0, 1]", decay_share);
  require(final_share >= 0 && final_share <= 1, "final_share", "in [0, 1]", final_share);
}

double TrainOptions::schedule(std::int64_t steps_done) const {
  if (steps_done < warmup) {
    return static_cast<double>(steps_done + 1) / static_cast<double>(warmup);
  }
  if (decay == Decay::None) {
    return 1;
  }
  const double length = std::max(decay_share * static_cast<double>(steps - warmup), 1.0);
  const double left = std::clamp(static_cast<double>(steps - steps_done) / length, 0.0, 1.0);
  const double height = decay == Decay::Linear ? left : (1 - std::cos(std::numbers::pi * left)) / 2;
  return final_share + (1 - final_share) * height;
}

}  // namespace headwise
