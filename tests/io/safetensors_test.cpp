#include "headwise/io/safetensors.h"

#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "support/testing.h"

namespace headwise::test {
namespace {

std::string file_with(const std::string& header, std::size_t data_bytes) {
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{header.size()});
  return std::string(length.begin(), length.end()) + header + std::string(data_bytes, '\0');
}

std::string entry(const char* name, const char* shape, const char* offsets,
                  const char* type = "F32") {
  return c10::str('"', name, R"(":{"dtype":")", type, R"(","shape":)", shape, R"(,"data_offsets":)",
                  offsets, '}');
}

TEST(Safetensors, KeepsEveryTypeShapeAndStride) {
  const ScratchFolder folder;
  const std::map<std::string, at::Tensor> tensors{{"transposed", at::randn({3, 5}).t()},
                                                  {"scalar", at::randn({}, at::kDouble)},
                                                  {"empty", at::randn({0, 4})},
                                                  {"flags", at::randn({3}) > 0},
                                                  {"重み", at::randn({3}).to(at::kBFloat16)},
                                                  {"expanded", at::arange(2).expand({3, 2})}};
  save_safetensors(folder / "a.safetensors", tensors, {{"note", "é\n"}});
  const auto loaded = load_safetensors(folder / "a.safetensors");
  ASSERT_EQ(loaded.size(), tensors.size());
  for (const auto& [name, tensor] : tensors) {
    EXPECT_EQ(loaded.at(name).scalar_type(), tensor.scalar_type());
    EXPECT_TRUE(loaded.at(name).equal(tensor)) << name;
  }
  EXPECT_EQ(load_safetensors_metadata(folder / "a.safetensors").at("note"), "é\n");
}

TEST(Safetensors, TrustsNothingInAFile) {
  const auto one = [](const char* shape, const char* offsets, std::size_t bytes) {
    return file_with('{' + entry("w", shape, offsets) + '}', bytes);
  };
  const std::string first = '{' + entry("a", "[2]", "[0,8]") + ',';
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "ends too early"},
      {std::string(16, '\xff'), "header claims"},
      {file_with("{", 0), "not valid JSON"},
      {file_with("[]", 0), "not a JSON object"},
      {file_with(std::string(100000, '['), 0), "nests deeper"},
      {file_with(R"({"w":1})", 0), "lacks a dtype"},
      {file_with(R"({"__metadata__":{"a":1}})", 0), "not text"},
      {file_with('{' + entry("w", "[1]", "[0,4]", "F33") + '}', 4), "F33"},
      {one("[2]", "[0,8]", 4), "cut short"},
      {one("[2]", "[0,8]", 12), "holds 12"},
      {one("[3]", "[0,8]", 8), "needs 12 bytes"},
      {one("[2]", "[8,0]", 8), "needs 8 bytes"},
      {one("[2]", "[0]", 8), "data_offsets"},
      {one("[-2]", "[0,8]", 8), "shape [-2]"},
      {one("[2.5]", "[0,8]", 8), "shape [2.5]"},
      {one("[4611686018427387904,4]", "[0,0]", 0), "impossibly large"},
      {one("[0,4611686018427387904,4]", "[0,0]", 0), "impossibly large"},
      {one("[1000000000000]", "[0,4000000000000]", 8), "cut short"},
      {file_with(first + entry("b", "[2]", "[4,12]") + '}', 12), "starts at byte 4"},
      {file_with(first + entry("a", "[2]", "[0,8]") + '}', 8), "twice"},
      {"PK\3\4 and the rest of a zip file", "load_tensors"},
      {"\x80\2 and the rest of a pickle", "load_tensors"},
      {"version https://example.com/spec/v1", "Git LFS"}};
  const ScratchFolder folder;
  for (const auto& [bytes, words] : cases) {
    const std::filesystem::path path = folder.write("bad.safetensors", bytes);
    EXPECT_TRUE(refuses([&] { load_safetensors(path); }, {words, "bad.safetensors"}));
  }
  EXPECT_TRUE(refuses([&] { load_safetensors(folder / "absent"); }, {"No such file"}));
  EXPECT_TRUE(refuses([&] { load_safetensors(folder.path()); }, {"directory"}));
}

TEST(Safetensors, NoticesAChangeToANameANumberOrOurOwnMetadata) {
  const ScratchFolder folder;
  save_safetensors(folder / "a", {{"weight", at::full({5}, 'x', at::kByte)}},
                   {{"headwise.step", "seven"}, {"note", "eight"}});
  const auto load_with_a_changed = [&](const char* word) {
    std::string bytes = c10::str(std::ifstream(folder / "a").rdbuf());
    ++bytes.at(bytes.find(word) + 1);
    return load_safetensors(folder.write("changed", bytes));
  };
  for (const char* word : {"weight", "xxxxx", "seven"}) {
    EXPECT_TRUE(refuses([&] { load_with_a_changed(word); }, {"changed is damaged"})) << word;
  }
  EXPECT_EQ(load_with_a_changed("note").size(), 1);
  EXPECT_FALSE(load_safetensors_metadata(folder / "a").contains("headwise.checksum"));
}

TEST(Safetensors, AFailedWriteLeavesTheOldFileWhole) {
  const ScratchFolder folder;
  const std::filesystem::path path = folder / "a.safetensors";
  save_safetensors(path, {{"w", at::ones({2})}});

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit nearly_full{1000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &nearly_full);
  const auto refused =
      refuses([&] { save_safetensors(path, {{"w", at::zeros({1000})}}); }, {"cannot write"});
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_TRUE(refused);
  EXPECT_TRUE(holds(load_safetensors(path).at("w"), {1, 1}));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
}

}  // namespace
}  // namespace headwise::test
