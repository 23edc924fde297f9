// LibTorch's headers declare its backends only under these names.
#define USE_DISTRIBUTED
#define USE_C10D_GLOO
#ifdef HEADWISE_NCCL
#define USE_C10D_NCCL
#endif

#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>
#include <netdb.h>
#include <sched.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <unistd.h>

#include <future>
#include <thread>

#include "os/process.h"
#include "train/ranks/transport.h"

namespace headwise::train {
namespace {

using StorePointer = c10::intrusive_ptr<c10d::Store>;

/// Runs `work`, and puts whatever c10d or Gloo throws in our own words.
template <class Work>
auto in_contact(const Launch& launch, const Work& work) {
  std::string cause;
  try {
    return work();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    cause = error.msg();
  } catch (const std::exception& error) {
    cause = error.what();
  }
  TORCH_CHECK(false, "rank ", launch.rank, " has no contact with another rank, which has ended or ",
              "has been silent for ", launch.timeout.count(),
              " s (HEADWISE_RANK_TIMEOUT): ", cause);
}

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Addresses addresses_of_store(const Launch& launch, int socket_type) {
  const addrinfo wanted{.ai_socktype = socket_type};
  addrinfo* found = nullptr;
  const int error =
      getaddrinfo(launch.store_host.c_str(), c10::str(launch.store_port).c_str(), &wanted, &found);
  TORCH_CHECK(error == 0, launch.store_host, ": ", gai_strerror(error));
  return {found, freeaddrinfo};
}

/// The store has no password, and left to itself it would listen on every interface.
int socket_for_store(const Launch& launch) {
  const Addresses all = addresses_of_store(launch, SOCK_STREAM);
  int reason = 0;
  for (const addrinfo* each = all.get(); each != nullptr; each = each->ai_next) {
    const int listener = socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const int on = 1;
    setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    if (bind(listener, each->ai_addr, each->ai_addrlen) == 0) {
      return listener;
    }
    reason = errno;
    close(listener);
  }
  TORCH_CHECK(false, "cannot listen on MASTER_ADDR ", launch.store_host, ", port ",
              launch.store_port, ": ", std::generic_category().message(reason));
}

/// The address from which this machine reaches the store. Gloo's own default is that of the
/// machine's name, which is often one that other machines cannot reach.
std::string own_address(const Launch& launch) {
  const Addresses all = addresses_of_store(launch, SOCK_DGRAM);  // connecting one sends nothing
  for (addrinfo* found = all.get(); found != nullptr; found = found->ai_next) {
    const int probe = socket(found->ai_family, SOCK_DGRAM, 0);
    const auto closing = c10::make_scope_exit([&] { close(probe); });
    std::array<char, NI_MAXHOST> text{};
    if (connect(probe, found->ai_addr, found->ai_addrlen) == 0 &&
        getsockname(probe, found->ai_addr, &found->ai_addrlen) == 0 &&
        getnameinfo(found->ai_addr, found->ai_addrlen, text.data(), text.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      return text.data();
    }
  }
  TORCH_CHECK(false, "there is no route to ", launch.store_host);
}

/// A part of the store that no earlier attempt has used. The store outlives a restart, and
/// machines do not agree on how many there have been. So each rank takes a new ticket, and rank 0
/// answers its latest ticket with the attempt's number until the rank confirms it.
StorePointer store_of_this_attempt(const Launch& launch) {
  static const StorePointer kStore = c10::make_intrusive<c10d::TCPStore>(
      launch.store_host,
      c10d::TCPStoreOptions{.port = launch.store_port,
                            .isServer = launch.serves_store,
                            .timeout = launch.timeout,
                            .masterListenFd = launch.serves_store
                                                  ? std::optional(socket_for_store(launch))
                                                  : std::nullopt});
  const auto tickets = [](std::int64_t rank) { return c10::str("headwise/tickets/", rank); };
  const auto answer = [&](std::int64_t rank, std::int64_t taken) {
    return c10::str(tickets(rank), '/', kStore->add(tickets(rank), taken));
  };
  const std::string attempt = launch.rank == 0
                                  ? c10::str("headwise/", kStore->add("headwise/attempts", 1))
                                  : kStore->get_to_str(answer(launch.rank, 1));
  const StorePointer store = c10::make_intrusive<c10d::PrefixStore>(attempt, kStore);
  store->set(c10::str("joined/", launch.rank), "yes");
  const auto deadline = std::chrono::steady_clock::now() + launch.timeout;
  for (std::int64_t rank = 1; launch.rank == 0 && rank < launch.count; ++rank) {
    while (!store->check({c10::str("joined/", rank)})) {
      TORCH_CHECK(std::chrono::steady_clock::now() < deadline, "rank ", rank, " did not join");
      kStore->set(answer(rank, 0), attempt);
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
  return store;
}

/// It needs a thread of its own, whose scheduling it changes.
c10::intrusive_ptr<c10d::Backend> new_gloo(const Launch& launch, const StorePointer& store) {
  // Gloo's socket thread would otherwise spin on a lock whose holder it has just displaced.
  os::schedule_as_batch_work();

  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(launch.timeout);
  const std::string interfaces = c10::utils::get_env("GLOO_SOCKET_IFNAME").value_or("");
  for (const std::string_view name : c10::split(interfaces, ',')) {
    options->devices.push_back(Gloo::createDeviceForInterface(std::string(name)));
  }
  if (interfaces.empty()) {
    options->devices = {Gloo::createDeviceForHostname(own_address(launch))};
  }
  return c10::make_intrusive<Gloo>(store, launch.rank, launch.count, options);
}

c10::intrusive_ptr<c10d::Backend> new_nccl([[maybe_unused]] const Launch& launch,
                                           [[maybe_unused]] const StorePointer& store) {
#ifdef HEADWISE_NCCL
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = launch.timeout;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(
      c10::make_intrusive<c10d::PrefixStore>("nccl", store), launch.rank, launch.count, options);
#else
  TORCH_CHECK(false, "headwise was built without NCCL, so it cannot train on GPUs under torchrun. ",
              "That needs a LibTorch with NCCL, nccl.h and CUDA Toolkit 12.4 or later");
#endif
}

class C10dTransport : public Transport {
 public:
  explicit C10dTransport(const Launch& launch)
      : launch_(launch),
        store_(in_contact(launch, [&] { return store_of_this_attempt(launch); })),
        gloo_(in_contact(launch, [&] {
          return std::async(std::launch::async, new_gloo, launch, store_).get();
        })) {}

  /// NCCL's `shutdown` waits for the other ranks, which after an error may be waiting for this one.
  /// So Gloo closes first, which ends their wait, and a rank that is failing waits for nobody.
  ~C10dTransport() override {
    gloo_.reset();
    if (nccl_) {
      std::uncaught_exceptions() > 0 || has_lost_contact_ ? nccl_->abort() : nccl_->shutdown();
    }
  }

  void sum(const at::Tensor& values) override {
    run(values, [](c10d::Backend& backend, auto& list) { return backend.allreduce(list); });
  }

  void broadcast(const at::Tensor& values) override {
    run(values, [](c10d::Backend& backend, auto& list) { return backend.broadcast(list); });
  }

 private:
  /// On a GPU only the stream waits for the result.
  template <class Start>
  void run(const at::Tensor& values, const Start& start) {
    if (!values.is_cpu() && !nccl_) {
      nccl_ = new_nccl(launch_, store_);
    }
    std::vector<at::Tensor> list{values};
    auto unless_done = c10::make_scope_exit([&] { has_lost_contact_ = true; });
    in_contact(launch_, [&] { start(values.is_cpu() ? *gloo_ : *nccl_, list)->wait(); });
    unless_done.release();
  }

  Launch launch_;
  StorePointer store_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  c10::intrusive_ptr<c10d::Backend> nccl_;
  bool has_lost_contact_ = false;
};

}  // namespace

std::unique_ptr<Transport> connect_ranks(const Launch& launch) {
  return std::make_unique<C10dTransport>(launch);
}

}  // namespace headwise::train
