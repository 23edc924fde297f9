// What the objectives share: a batch and the held-out data, divided among the ranks.
#pragma once

#include <ATen/ATen.h>

#include "headwise/train/process_group.h"

namespace headwise::tasks {

/// What depends on some rows of the data.
using OfRows = std::function<at::Tensor(const at::Tensor& rows)>;

/// This rank's loss, such that the ranks' mean is that of all `rows` for each of their `targets`.
inline at::Tensor loss_of_share(const ProcessGroup& group, std::int64_t batch,
                                const at::Tensor& rows, const at::Tensor& targets,
                                const OfRows& summed_loss) {
  const at::Tensor share = group.share_of(rows);
  if (share.numel() == 0) {
    return at::zeros({}, rows.device());
  }
  const at::Tensor loss =
      group.with_own_seed(batch, rows.device(), [&] { return summed_loss(share); });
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
