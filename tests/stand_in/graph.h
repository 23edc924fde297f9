// Capture and replay. A captured operator does run, since only that gives its results their
// shapes, but the end of the capture undoes all that it wrote.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string_view>

#include "stand_in/memory.h"

namespace headwise::stand_in {

bool is_capturing();
/// Null outside a capture.
std::shared_ptr<Pool> pool_of_capture();

/// Throws during a capture, and spoils it.
void refuse_during_capture(std::string_view action);

// These three are for the operators of a capture. The tensors are the host's aliases.
void note_overwrite(const at::Tensor& written);
void note_result(const at::Tensor& fresh);
void record_for_replay(at::Device device, std::function<void()> operation);

}  // namespace headwise::stand_in
