#include "stand_in/graph.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "gpu/runtime.h"
#include "stand_in/memory.h"
#include "stand_in/stand_in.h"

namespace headwise::stand_in {
namespace {

c10::Stream current_stream(at::Device device) {
  return c10::impl::getDeviceGuardImpl(at::kCUDA)->getStream(device);
}

struct Capture {
  /// A storage, and its bytes from before the capture if it had any.
  using Undo = std::pair<c10::Storage, std::vector<char>>;

  c10::Stream stream = current_stream(at::kCUDA);
  at::Generator generator = at::globalContext().defaultGenerator(stream.device());
  at::Tensor generator_state = generator.get_state();
  std::map<const c10::StorageImpl*, Undo> written;
  std::vector<std::function<void()>> operations;
  std::shared_ptr<Pool> pool;
  bool spoiled = false;

  void undo() {
    generator.set_state(generator_state);
    for (const auto& [key, undo] : written) {
      const auto& [storage, bytes] = undo;
      poison(storage);
      std::copy(bytes.begin(), bytes.end(), static_cast<char*>(storage.mutable_data()));
    }
  }
};

/// As in CUDA's global capture mode, it binds every thread.
std::unique_ptr<Capture> open_capture;

class RecordedGraph : public gpu::Graph {
 public:
  explicit RecordedGraph(const RecordedGraph* neighbour)
      : pool_(neighbour ? neighbour->pool_ : std::make_shared<Pool>()) {}

  void capture(const std::function<void()>& work) override {
    refuse_during_capture("another capture");
    TORCH_CHECK(current_stream(at::kCUDA).id() != 0,
                "CUDA graphs must be captured on a non-default stream");
    open_capture = std::make_unique<Capture>();
    const auto close = c10::make_scope_exit([] { std::exchange(open_capture, nullptr)->undo(); });
    open_capture->pool = pool_;
    work();
    TORCH_CHECK_WITH(OutOfMemoryError, !has_fault("capture-memory"), "CUDA out of memory");
    open_capture->spoiled = open_capture->spoiled || has_fault("capture-error");
    TORCH_CHECK(!open_capture->spoiled, "CUDA error: the capture failed after an earlier error");
    operations_ = std::move(open_capture->operations);
  }

  void replay() override {
    TORCH_CHECK(!operations_.empty(), "a replay needs a successful capture");
    for (const auto& operation : operations_) {
      operation();
    }
  }

 private:
  std::shared_ptr<Pool> pool_;
  std::vector<std::function<void()>> operations_;
};

}  // namespace

bool is_capturing() { return open_capture != nullptr; }

std::shared_ptr<Pool> pool_of_capture() { return open_capture ? open_capture->pool : nullptr; }

void refuse_during_capture(std::string_view action) {
  if (open_capture) {
    open_capture->spoiled = true;
    TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing: ", action);
  }
}

void note_overwrite(const at::Tensor& written) {
  const c10::Storage& storage = written.storage();
  if (!open_capture->written.contains(storage.unsafeGetStorageImpl())) {
    const auto* bytes = static_cast<const char*>(storage.data());
    open_capture->written[storage.unsafeGetStorageImpl()] = {storage,
                                                             {bytes, bytes + storage.nbytes()}};
  }
}

void note_result(const at::Tensor& fresh) {
  open_capture->written[fresh.storage().unsafeGetStorageImpl()] = {fresh.storage(), {}};
}

void record_for_replay(at::Device device, std::function<void()> operation) {
  if (current_stream(device) != open_capture->stream) {
    refuse_during_capture("an operation on another stream");
  }
  open_capture->operations.push_back(std::move(operation));
}

}  // namespace headwise::stand_in

std::unique_ptr<headwise::gpu::Graph> headwise::gpu::new_graph(const Graph* neighbour) {
  using stand_in::RecordedGraph;
  TORCH_CHECK(!stand_in::has_fault("no-graphs"), "this headwise was built without CUDA graphs");
  return std::make_unique<RecordedGraph>(static_cast<const RecordedGraph*>(neighbour));
}
