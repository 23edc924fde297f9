#include "ops/profile.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/util/env.h>
#include <c10/util/hash.h>
#include <nlohmann/json.hpp>
#include <torch/version.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <mutex>

#include "gpu/runtime.h"

namespace headwise::ops {
namespace {

// kKernelBuild and kShippedProfiles, from cmake/Profiles.cmake.
#include "profiles.inc"

std::shared_ptr<const Profile> find_profile(at::Device device) {
  constexpr std::uintmax_t kMostBytes = 1 << 20;
  const std::filesystem::path path = profile_path(device);
  std::ostringstream own;
  if (std::error_code absent; std::filesystem::file_size(path, absent) <= kMostBytes) {
    own << std::ifstream(path).rdbuf();
  }
  std::shared_ptr<const Profile> profile = parse_profile(own.str(), device);
  for (const std::string_view shipped : kShippedProfiles) {
    profile = profile ? profile : parse_profile(shipped, device);
  }
  return profile;
}

std::mutex profiles_mutex;
std::map<c10::DeviceIndex, std::shared_ptr<const Profile>> profiles_by_device;

}  // namespace

std::string profile_key(at::Device device) {
  const auto& [name, capability] = gpu::properties(device);
  return c10::str(name, " (sm_", capability, "), LibTorch " TORCH_VERSION " for CUDA ",
                  at::detail::getCUDAHooks().versionCUDART(), ", kernel ", kKernelBuild);
}

std::filesystem::path profile_path(at::Device device) {
  std::filesystem::path cache = c10::utils::get_env("XDG_CACHE_HOME").value_or("");
  if (!cache.is_absolute()) {
    cache = std::filesystem::path(c10::utils::get_env("HOME").value_or("")) / ".cache";
  }
  const std::string name = c10::sha1(profile_key(device)).str().substr(0, 16) + ".json";
  return cache.is_absolute() ? cache / "headwise/profiles" / name : "";
}

std::string profile_as_json(const Profile& profile, at::Device device) {
  using Json = nlohmann::ordered_json;
  const auto times = [](Milliseconds ms) { return Json{{"flash", ms.flash}, {"torch", ms.torch}}; };
  Json rows = Json::array();
  for (const auto& [cell, forward, both] : profile.rows) {
    rows.push_back({{"kind", cell.kind_name()},
                    {"width", cell.width},
                    {"length", cell.length},
                    {"forward_ms", times(forward)},
                    {"both_ms", times(both)}});
  }
  Json layers = Json::array();
  for (const LayerRow& row : profile.layers) {
    layers.push_back(
        {{"kind", row.name()}, {"fused_ms", row.fused_ms}, {"torch_ms", row.torch_ms}});
  }
  return Json{
      {"key", profile_key(device)}, {"fault", profile.fault}, {"rows", rows}, {"layers", layers}}
      .dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

std::shared_ptr<const Profile> parse_profile(std::string_view json, at::Device device) try {
  const nlohmann::json all = nlohmann::json::parse(json);
  const auto times = [](const nlohmann::json& ms) {
    return Milliseconds{ms.at("flash"), ms.at("torch")};
  };
  Profile profile{all.at("fault").get<std::string>()};
  for (const nlohmann::json& row : all.at("rows")) {
    const auto* kind = std::ranges::find(kCallKinds, row.at("kind").get<std::string>());
    if (kind == kCallKinds.end()) {
      return nullptr;
    }
    profile.rows.push_back(
        {{static_cast<CallKind>(kind - kCallKinds.begin()), row.at("width"), row.at("length")},
         times(row.at("forward_ms")),
         times(row.at("both_ms"))});
  }
  for (const nlohmann::json& row : all.at("layers")) {
    const auto* kind = std::ranges::find(kGpuLayers, row.at("kind").get<std::string>());
    if (kind == kGpuLayers.end()) {
      return nullptr;
    }
    profile.layers.push_back(
        {static_cast<GpuLayer>(kind - kGpuLayers.begin()), row.at("fused_ms"), row.at("torch_ms")});
  }
  return all.at("key") == profile_key(device) ? std::make_shared<Profile>(profile) : nullptr;
} catch (const nlohmann::json::exception&) {
  return nullptr;
}

std::shared_ptr<const Profile> profile_of(at::Device device) {
  const std::scoped_lock lock(profiles_mutex);
  if (!profiles_by_device.contains(device.index())) {
    profiles_by_device[device.index()] = find_profile(device);
  }
  return profiles_by_device[device.index()];
}

void use_profile(at::Device device, std::shared_ptr<const Profile> profile) {
  const std::scoped_lock lock(profiles_mutex);
  profiles_by_device[device.index()] = std::move(profile);
}

}  // namespace headwise::ops
