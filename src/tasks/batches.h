// What the objectives share: a batch and the held-out data, divided among the ranks.
#pragma once

#include <ATen/ATen.h>

#include "headwise/train/dataset.h"
#include "headwise/train/process_group.h"
#include "ops/layers/tokens.h"

namespace headwise::tasks {

inline at::Tensor summed_loss(const at::Tensor& logits, const at::Tensor& targets) {
  return ops::summed_cross_entropy(logits, targets, Batch::kNoTarget);
}

/// The summed loss, the number of targets, and the number of rows that are exactly right, of those
/// that `may_be_right`. If each token is the likeliest after the right ones, greedy decoding writes
/// just that answer.
inline at::Tensor totals_of(const at::Tensor& logits, const at::Tensor& targets,
                            const at::Tensor& may_be_right = {}) {
  const at::Tensor is_scored = targets != Batch::kNoTarget;
  const at::Tensor right = ((logits.argmax(-1) == targets) | ~is_scored).all(1);
  return at::stack({summed_loss(logits, targets).to(at::kDouble), is_scored.sum(at::kDouble),
                    (may_be_right.defined() ? right & may_be_right : right).sum(at::kDouble)});
}

/// What depends on some rows of the data.
using OfRows = std::function<at::Tensor(const at::Tensor& rows)>;

/// This rank's loss, such that the ranks' mean is that of all `rows` for each of their `targets`.
inline at::Tensor loss_of_share(const ProcessGroup& group, std::int64_t batch,
                                const at::Tensor& rows, const at::Tensor& targets,
                                const OfRows& loss_of) {
  const at::Tensor share = group.share_of(rows);
  if (share.numel() == 0) {
    return at::zeros({}, rows.device());
  }
  const at::Tensor loss = group.with_own_seed(batch, rows.device(), [&] { return loss_of(share); });
  return (group.count() > 1 ? loss * group.count() : loss) / targets;
}

/// How an evaluation is carried out.
struct Scoring {
  /// Gets the share that is done, after each batch.
  std::function<void(double)> on_progress;
  /// The processes that share the work, if any do.
  std::optional<ProcessGroup> group;

  /// The sum of `totals`, which has three, over `count` row numbers spread evenly below `size`.
  at::Tensor sum_over(std::int64_t count, std::int64_t size, std::int64_t batch_size,
                      at::Device device, const OfRows& totals) const {
    const at::Tensor all = (at::arange(count, device) * size).floor_divide(count);
    const at::Tensor numbers = group ? group->share_of(all) : all;
    at::Tensor sum = at::zeros({3}, at::device(device).dtype(at::kDouble));
    for (std::int64_t done = 0; done < numbers.numel();) {
      const at::Tensor part = numbers.slice(0, done, done + batch_size);
      sum += totals(part);
      done += part.numel();
      if (on_progress) {
        on_progress(static_cast<double>(done) / static_cast<double>(numbers.numel()));
      }
    }
    return group ? group->sum(sum) : sum;
  }
};

}  // namespace headwise::tasks
