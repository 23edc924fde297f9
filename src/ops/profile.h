// What `headwise tune` found out about our CUDA kernels on one GPU; docs/gpu.md gives the format.
#pragma once

#include <c10/core/Device.h>

#include <array>
#include <filesystem>
#include <memory>
#include <vector>

namespace headwise::ops {

/// The grid that is timed. A call with several of these options counts as the last of them.
enum class CallKind : std::uint8_t { Plain, Window, Dropout, Padded, Packed, Bias, Softcap };
inline constexpr std::array<std::string_view, 7> kCallKinds{"plain",  "window", "dropout", "padded",
                                                            "packed", "bias",   "softcap"};
inline constexpr std::array<std::int64_t, 3> kProfiledWidths{32, 64, 128};
inline constexpr std::array<std::int64_t, 3> kProfiledLengths{64, 256, 2048};

struct ProfileCell {
  CallKind kind;
  std::int64_t width;
  std::int64_t length;

  std::string_view kind_name() const { return kCallKinds.at(static_cast<std::size_t>(kind)); }
  bool operator==(const ProfileCell&) const = default;
};

struct Milliseconds {
  double flash;
  double torch;
  double least_lead = 1;

  bool flash_wins() const { return flash * least_lead < torch; }
};

struct ProfileRow {
  /// A near tie on plain calls goes to LibTorch, whose kernels suit more shapes than a row times.
  ProfileRow(ProfileCell cell, Milliseconds forward_ms, Milliseconds both_ms)
      : cell(cell), forward(forward_ms), both(both_ms) {
    forward.least_lead = both.least_lead = cell.kind == CallKind::Plain ? 1.05 : 1;
  }

  ProfileCell cell;
  Milliseconds forward;
  Milliseconds both;  // forward plus backward
};

/// The layers around attention that have a kernel.
enum class GpuLayer : std::uint8_t { Norm, SquaredRelu, SwiGlu, Rotary, QkNorm };
inline constexpr std::array<std::string_view, 5> kGpuLayers{"norm", "squared-relu", "swiglu",
                                                            "rotary", "qk-norm"};

/// Forward plus backward.
struct LayerRow {
  GpuLayer layer;
  double fused_ms;
  double torch_ms;

  std::string_view name() const { return kGpuLayers.at(static_cast<std::size_t>(layer)); }
  bool fused_wins() const { return fused_ms < torch_ms; }
};

struct Profile {
  std::string fault;  // how a kernel failed its check, if one did
  std::vector<ProfileRow> rows;
  std::vector<LayerRow> layers;
};

/// What a profile is valid for: the GPU, LibTorch and our build, in words.
std::string profile_key(c10::Device device);
/// Its file in the user's cache, or empty if there is no such folder.
std::filesystem::path profile_path(c10::Device device);

std::string profile_as_json(const Profile& profile, c10::Device device);
/// Null if `json` is damaged, or has another key.
std::shared_ptr<const Profile> parse_profile(std::string_view json, c10::Device device);

/// The user's profile, else a shipped one, else null. A process looks only once, so that all
/// passes of a call agree.
std::shared_ptr<const Profile> profile_of(c10::Device device);
/// Replaces it for this process.
void use_profile(c10::Device device, std::shared_ptr<const Profile> profile);

}  // namespace headwise::ops
