#include <ATen/TensorOperators.h>

#include <map>
#include <span>

#include "io/json.h"
#include "page/heads.h"

namespace headwise::page {
namespace {

/// page.html, with page.css and page.js inside it.
constexpr std::string_view kPage =
#include "page.inc"
    ;

std::string base64(std::span<const std::uint8_t> bytes) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (std::size_t bit = 0; bit < 8 * bytes.size(); bit += 6) {
    const std::size_t i = bit / 8;
    const unsigned pair = bytes[i] << 8 | (i + 1 < bytes.size() ? bytes[i + 1] : 0);
    text += kDigits[pair >> (10 - bit % 8) & 63];
  }
  return text;
}

io::Json data_of(const Heads& heads) {
  const Heads shown = heads.in_whole_characters();
  io::Json data{
      {"part", heads.part}, {"tokens", shown.queries}, {"headsPerLayer", shown.weights.size(1)}};
  if (!shown.keys.empty()) {
    data["keyTokens"] = shown.keys;
  }
  if (heads.loss_changes.defined()) {
    data["loss"] = heads.loss;
  }
  const std::map<std::string, at::Tensor> figures{{"entropy", heads.entropies()},
                                                  {"distance", heads.mean_distances()},
                                                  {"induction", heads.induction},
                                                  {"previousToken", heads.previous_token},
                                                  {"lossChange", heads.loss_changes}};
  for (std::int64_t layer = 0; layer < shown.weights.size(0); ++layer) {
    for (std::int64_t head = 0; head < shown.weights.size(1); ++head) {
      // A byte holds a weight's square root, which keeps small weights apart.
      const at::Tensor levels =
          (shown.weights[layer][head].clamp_max(1).sqrt() * 255).round().to(at::kByte).contiguous();
      io::Json& entry = data["heads"].emplace_back(
          io::Json{{"layer", layer},
                   {"head", head},
                   {"levels", base64({levels.const_data_ptr<std::uint8_t>(), levels.nbytes()})}});
      for (const auto& [name, values] : figures) {
        if (values.defined()) {
          entry[name] = values[layer][head].item<double>();
        }
      }
    }
  }
  return data;
}

}  // namespace

std::string to_page(const std::vector<Heads>& parts, const std::string& title) {
  io::Json data = data_of(parts.front());
  data["title"] = title;
  data["otherParts"] = io::Json::array();
  for (const Heads& other : std::span(parts).subspan(1)) {
    data["otherParts"].push_back(data_of(other));
  }
  constexpr std::string_view kPlace = "PAGE_DATA";
  std::string page(kPage.substr(0, kPage.find(kPlace)));
  // Without a '<', nothing in the data can end its script element.
  for (const char c :
       data.dump(-1, ' ', /*ensure_ascii=*/true, io::Json::error_handler_t::replace)) {
    page += c == '<' ? std::string_view("\\u003c") : std::string_view(&c, 1);
  }
  return page.append(kPage.substr(kPage.find(kPlace) + kPlace.size()));
}

}  // namespace headwise::page
