#include "train/ranks/transport.h"

namespace headwise::train {

std::unique_ptr<Transport> connect_ranks(const Launch& launch) {
  TORCH_CHECK(launch.count == 1, "this is one of ", launch.count,
              " processes, but headwise was built without c10d, so they cannot train together. It "
              "needs a LibTorch with Gloo, and Gloo's headers: run scripts/setup and build again");
  return nullptr;
}

}  // namespace headwise::train
