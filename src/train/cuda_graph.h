#pragma once

#include <c10/core/Stream.h>

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "gpu/runtime.h"

namespace headwise::train {

/// Does repeated work by calling it the first few times, and from then on by replaying a CUDA graph
/// of it. Each `shape` of the work has its own graph, and all share their memory.
class CudaGraphs {
 public:
  /// Where a graph cannot be had, this and the others throw if `required`. Otherwise they note why,
  /// and the work is simply called from then on.
  CudaGraphs(c10::Device device, bool required);

  void run(std::int64_t shape, const std::function<void()>& work);
  bool would_capture(std::int64_t shape) const;

  /// For work that has changed: it is called and captured anew.
  void start_again() { warm_ups_.clear(); }
  /// Frees the graphs for good.
  void give_up(const std::string& reason);
  /// Does so if that would free memory, and says whether it did.
  bool give_up_for_memory();
  const std::optional<std::string>& why_none() const { return why_none_; }

 private:
  bool is_warm(std::int64_t shape) const;
  void on_side_stream(const std::function<void()>& work) const;
  void unless_it_fails(const std::function<void()>& attempt);

  bool required_;
  c10::Stream side_{c10::Stream::DEFAULT, c10::kCPU};  // a graph cannot be of the default stream
  std::multiset<std::int64_t> warm_ups_;               // by shape
  std::map<std::int64_t, std::unique_ptr<gpu::Graph>> graphs_;
  std::optional<std::string> why_none_;
};

}  // namespace headwise::train
