#pragma once

#include <c10/core/Device.h>

#include <string>

namespace headwise {

/// "cpu", "cuda", "cuda:N", or "auto" for a GPU where there is one. Under torchrun, "cuda" and
/// "auto" are the GPU of the local rank. Throws c10::Error, saying why, for a GPU that is not
/// there or that LibTorch has no code for; "auto" then warns, and takes the CPU.
c10::Device select_device(const std::string& name);

}  // namespace headwise
