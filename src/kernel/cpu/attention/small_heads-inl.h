// Both passes for heads that are too small to pay for a panel's set-up. A task takes one head in
// each lane, and all of their keys at once, so the softmax is the textbook's:
//
//   P = softmax(Q K^T)     O = P V          dS = P * (dO V^T - delta), with delta = sum(P * dO V^T)
//   dQ = dS K              dK = dS^T Q      dV = P^T dO
#if defined(HEADWISE_KERNEL_SMALL_HEADS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADWISE_KERNEL_SMALL_HEADS_INL_H
#undef HEADWISE_KERNEL_SMALL_HEADS_INL_H
#else
#define HEADWISE_KERNEL_SMALL_HEADS_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "kernel/cpu/attention/dropout-inl.h"
#include "kernel/cpu/attention/lanes-inl.h"
#include "kernel/cpu/attention/scratch.h"

HWY_BEFORE_NAMESPACE();
namespace headwise::kernel::HWY_NAMESPACE {

class SmallHeads {
 public:
  SmallHeads(const Problem& problem, Range kv_heads, Scratch& scratch)
      : problem_(problem),
        heads_(problem, kv_heads),
        scratch_(scratch),
        panel_(problem, 0, 0, {0, problem.group_rows()}),
        k_(LaneMatrix::in(scratch.k, problem.keys, problem.key_width)),
        v_(LaneMatrix::in(scratch.v, problem.keys, problem.value_width)),
        result_(
            LaneMatrix::in(scratch.out, kSquare, std::max(problem.key_width, problem.value_width))),
        real_(problem.key_mask != nullptr ? scratch.real.reserve(problem.keys * kLanes) : nullptr),
        key_codes_(scratch.dropout_code.reserve(problem.keys)) {
    for (std::int64_t key = 0; real_ != nullptr && key < problem.keys; ++key) {
      for (std::int64_t lane = 0; lane < kLanes; ++lane) {
        real_[key * kLanes + lane] = problem.key_mask[heads_.batch[lane] * problem.keys + key];
      }
    }
    for (std::int64_t key = 0; problem.dropout && key < problem.keys; ++key) {
      key_codes_[key] = problem.dropout.key_code(key);
    }
    const Range keys{0, problem.keys};
    by_key(problem.k, problem.key_width).read(keys, k_, scratch.staging);
    by_key(problem.v, problem.value_width).read(keys, v_, scratch.staging);
    zero_padding(keys, k_, problem.key_width);
    zero_padding(keys, v_, problem.value_width);
  }

  void forward(const ForwardResult& result) const {
    const LaneMatrix q = LaneMatrix::in(scratch_.q, kSquare, problem_.key_width);
    const LaneMatrix weights = LaneMatrix::in(scratch_.scores, kSquare, problem_.keys);
    const auto queries = by_query(problem_.q, problem_.key_width);
    const auto out = by_query(result.out, problem_.value_width);
    for (std::int64_t first = 0; first < panel_.size(); first += kSquare) {
      const Range rows = nth_range(first / kSquare, kSquare, panel_.size());
      queries.read(rows, q, scratch_.staging, problem_.scale);
      multiply_lanes(q, k_.t(), weights, panel_.reach_of(rows), {0, problem_.key_width});
      for (std::int64_t row = first; row < rows.end; ++row) {
        softmax(row, panel_.reach_of(rows), weights.at(row - first), result.normalizers);
        drop(row, weights.at(row - first));
      }
      multiply_lanes(weights, v_, result_, {0, problem_.value_width}, panel_.reach_of(rows));
      out.write(rows, result_, problem_.dropout.kept_scale());
    }
  }

  void backward(const Input& grad_out_array, const Gradients& gradients) const {
    const std::int64_t key_width = problem_.key_width;
    const std::int64_t value_width = problem_.value_width;
    const LaneMatrix q = LaneMatrix::in(scratch_.q, panel_.size(), key_width);
    const LaneMatrix grad_out = LaneMatrix::in(scratch_.grad_out, panel_.size(), value_width);
    const LaneMatrix weights = LaneMatrix::in(scratch_.scores, panel_.size(), problem_.keys);
    const LaneMatrix grads = LaneMatrix::in(scratch_.grad_scores, panel_.size(), problem_.keys);
    const auto queries = by_query(problem_.q, key_width);
    const auto grad_outs = by_query(grad_out_array, value_width);
    const auto grad_q = by_query(gradients.q, key_width);
    for (std::int64_t first = 0; first < panel_.size(); first += kSquare) {
      const Range rows = nth_range(first / kSquare, kSquare, panel_.size());
      const Range keys = panel_.reach_of(rows);
      queries.read(rows, q.from(first), scratch_.staging, problem_.scale);
      grad_outs.read(rows, grad_out.from(first), scratch_.staging, problem_.dropout.kept_scale());
      multiply_lanes(q.from(first), k_.t(), weights.from(first), keys, {0, key_width});
      multiply_lanes(grad_out.from(first), v_.t(), grads.from(first), keys, {0, value_width});
      for (std::int64_t row = first; row < rows.end; ++row) {
        softmax(row, keys, weights.at(row));
        drop(row, grads.at(row));
        differentiate_softmax(whole_squares(keys).within({0, problem_.keys}), weights.at(row),
                              grads.at(row));
        drop(row, weights.at(row));
      }
      multiply_lanes(grads.from(first), k_, result_, {0, key_width}, keys);
      grad_q.write(rows, result_, problem_.scale);
    }
    sum_over_rows(grads, q, gradients.k, key_width);
    sum_over_rows(weights, grad_out, gradients.v, value_width);
  }

 private:
  template <class Array>
  LaneArray<Array> by_query(const Array& array, std::int64_t width) const {
    return {heads_, array, problem_.group_size(), width};
  }
  template <class Array>
  LaneArray<Array> by_key(const Array& array, std::int64_t width) const {
    return {heads_, array, 1, width};
  }

  /// Where a lane's rows start in a dense [B,H,L] array.
  std::int64_t first_row(std::int64_t lane) const {
    return (heads_.batch[lane] * problem_.kv_heads + heads_.kv_head[lane]) * panel_.size();
  }

  /// The reverse of `Panel::reach_of`: the rows to which `causal` and `window` leave any of `keys`.
  Range rows_of(Range keys) const {
    const Range queries = Range{0, problem_.queries}.within(
        {keys.begin - problem_.query_offset - problem_.reach_ahead,
         keys.end - problem_.query_offset + problem_.reach_back});
    const std::int64_t group = problem_.group_size();
    return queries.empty() ? Range{} : Range{queries.begin * group, queries.end * group};
  }

  HWY_INLINE auto is_padding(std::int64_t key) const {
    return hn::Eq(load(real_ + key * kLanes), hn::Zero(kFloats));
  }

  /// `matrix` starts at the first of `keys`.
  void zero_padding(Range keys, LaneMatrix matrix, std::int64_t width) const {
    for (std::int64_t key = keys.begin; real_ != nullptr && key < keys.end; ++key) {
      for (std::int64_t j = 0; j < width; ++j) {
        float* element = matrix.at(key - keys.begin, j);
        store(hn::IfThenZeroElse(is_padding(key), load(element)), element);
      }
    }
  }

  /// Turns a row's scores into weights, with zeros in the rest of the squares of `keys`.
  HWY_INLINE void softmax(std::int64_t row, Range keys, float* scores,
                          Normalizer* normalizers = nullptr) const {
    const Range seen = panel_.reach_of({row, row + 1});
    Vec max = splat(kHidden);
    for (std::int64_t key = seen.begin; key < seen.end; ++key) {
      Vec score = load(scores + key * kLanes);
      if (real_ != nullptr) {
        score = hn::IfThenElse(is_padding(key), splat(kHidden), score);
        store(score, scores + key * kLanes);
      }
      max = hn::Max(max, score);
    }
    const Vec shift = finite_shift(max);
    Vec sum = hn::Zero(kFloats);
    for (std::int64_t key = seen.begin; key < seen.end; ++key) {
      const Vec weight = exp_nonpositive(hn::Sub(load(scores + key * kLanes), shift));
      store(weight, scores + key * kLanes);
      sum = hn::Add(sum, weight);
    }
    const Vec share = hn::IfThenZeroElse(hn::Eq(sum, hn::Zero(kFloats)), hn::Div(splat(1), sum));
    keys = whole_squares(keys);
    for (std::int64_t key = keys.begin; key < keys.end; ++key) {
      float* weight = scores + key * kLanes;
      store(seen.has(key) ? hn::Mul(load(weight), share) : hn::Zero(kFloats), weight);
    }
    if (normalizers != nullptr) {
      float maxima[kLanes];
      float sums[kLanes];
      store(max, maxima);
      store(sum, sums);
      normalizers += panel_.row_index(row);
      for (std::int64_t lane = 0; lane < heads_.count; ++lane) {
        normalizers[first_row(lane)] = {maxima[lane], sums[lane]};
      }
    }
  }

  /// Turns the gradients of a row's weights into those of its scores.
  static HWY_INLINE void differentiate_softmax(Range keys, const float* weights, float* grads) {
    Vec delta = hn::Zero(kFloats);
    for (std::int64_t i = keys.begin * kLanes; i < keys.end * kLanes; i += kLanes) {
      delta = hn::MulAdd(load(weights + i), load(grads + i), delta);
    }
    for (std::int64_t i = keys.begin * kLanes; i < keys.end * kLanes; i += kLanes) {
      store(hn::Mul(load(weights + i), hn::Sub(load(grads + i), delta)), grads + i);
    }
  }

  /// Zeroes the dropped elements of one of a row's lists.
  HWY_INLINE void drop(std::int64_t row, float* list) const {
    if (!problem_.dropout) {
      return;
    }
    std::uint32_t row_codes[kLanes];
    for (std::int64_t lane = 0; lane < kLanes; ++lane) {
      row_codes[lane] = problem_.dropout.row_code(first_row(lane) + panel_.row_index(row));
    }
    const Range seen = panel_.reach_of({row, row + 1});
    const std::int32_t threshold = problem_.dropout.threshold();
    for (std::int64_t key = seen.begin; key < seen.end; ++key) {
      zero_dropped(row_codes, key_codes_[key], threshold, list + key * kLanes);
    }
  }

  /// gradient = a^T b. Padding gets zeros, whatever the queries held.
  void sum_over_rows(LaneMatrix a, LaneMatrix b, const Output& gradient, std::int64_t width) const {
    const auto to = by_key(gradient, width);
    for (std::int64_t first = 0; first < problem_.keys; first += kSquare) {
      const Range keys = nth_range(first / kSquare, kSquare, problem_.keys);
      multiply_lanes(a.t().from(first), b, result_, {0, width}, rows_of(keys));
      zero_padding(keys, result_, width);
      to.write(keys, result_);
    }
  }

  const Problem& problem_;
  LaneHeads heads_;
  Scratch& scratch_;
  Panel panel_;  // of the first head; the others have the same rows
  LaneMatrix k_;
  LaneMatrix v_;
  LaneMatrix result_;  // kSquare rows on their way to the caller
  float* real_;        // [keys] vectors, 0 for padding; or null
  std::uint32_t* key_codes_;
};

inline void forward_small_heads(const Problem& problem, Range kv_heads,
                                const ForwardResult& result) {
  SmallHeads(problem, kv_heads, Scratch::of_this_thread()).forward(result);
}

inline void backward_small_heads(const Problem& problem, Range kv_heads, const Input& grad_out,
                                 const Gradients& gradients) {
  SmallHeads(problem, kv_heads, Scratch::of_this_thread()).backward(grad_out, gradients);
}

}  // namespace headwise::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
