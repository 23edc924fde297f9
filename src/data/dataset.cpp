#include "headwise/data/dataset.h"

#include <ATen/ATen.h>

namespace headwise {

Batch Batch::each(const std::function<at::Tensor(const at::Tensor&)>& change) const {
  Batch changed = *this;
  for (at::Tensor* x :
       {&changed.inputs, &changed.targets, &changed.key_mask, &changed.answer, &changed.is_whole}) {
    *x = x->defined() ? change(*x) : *x;
  }
  return changed;
}

Batch Batch::for_a_decoder() const {
  return {inputs, targets, key_mask, at::constant_pad_nd(targets.clamp_min(0), {1, -1}), is_whole};
}

std::int64_t Batch::parts_of(std::int64_t rows) {
  constexpr std::int64_t kLeastRows = 32;  // with fewer, the calls cost more than the padding
  constexpr std::int64_t kMostParts = 4;
  return std::clamp<std::int64_t>(rows / kLeastRows, 1, kMostParts);
}

std::vector<Batch> Batch::in_parts() const {
  if (!key_mask.defined() || !inputs.is_cpu()) {
    return {*this};
  }
  const at::Tensor lengths = at::stack({key_mask.sum(1), (targets != kNoTarget).sum(1)});  // [2,B]
  const std::int64_t count = parts_of(inputs.size(0));
  const at::Tensor order =
      count > 1 ? lengths.sum(0).argsort(/*stable=*/true, 0, false) : at::arange(inputs.size(0));
  std::vector<Batch> parts;
  for (const at::Tensor& rows : order.chunk(count)) {
    const at::Tensor widths = lengths.index_select(1, rows).amax(1).clamp_min(1);
    const auto cut = [&](const at::Tensor& x, std::int64_t side) {
      return x.defined() ? x.narrow(1, 0, widths[side].item<std::int64_t>()) : x;
    };
    const Batch narrow{cut(inputs, 0), cut(targets, 1), cut(key_mask, 0), cut(answer, 1), is_whole};
    parts.push_back(narrow.each([&](const at::Tensor& x) { return x.index_select(0, rows); }));
  }
  return parts;
}

std::int64_t Dataset::begin_step(std::int64_t /*batches*/, std::int64_t /*sequences*/) { return 0; }

std::array<double, 2> Dataset::tokens_in(std::int64_t sequences) const {
  const auto tokens = static_cast<double>(sequences * sequence_length);
  return {tokens, tokens};
}

}  // namespace headwise
