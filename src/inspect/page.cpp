#include <ATen/TensorOperators.h>

#include <span>

#include "inspect/inspection.h"
#include "io/json.h"

namespace headwise::inspect {
namespace {

/// page.html, with page.css and page.js inside it.
constexpr std::string_view kPage =
#include "inspect_page.inc"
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

}  // namespace

std::string to_page(const Inspection& inspection, const std::string& title) {
  io::Json data{{"title", title},
                {"tokens", inspection.tokens},
                {"headsPerLayer", inspection.heads_per_layer},
                {"loss", inspection.loss}};
  for (std::size_t i = 0; i < inspection.heads.size(); ++i) {
    // A byte holds a weight's square root, which keeps small weights apart.
    const at::Tensor levels =
        (inspection.weights[i].sqrt() * 255).round().to(at::kByte).contiguous();
    const HeadSummary& head = inspection.heads[i];
    data["heads"].push_back(
        {{"layer", head.layer},
         {"head", head.head},
         {"entropy", head.entropy},
         {"distance", head.mean_distance},
         {"lossChange", head.loss_change},
         {"levels", base64({levels.const_data_ptr<std::uint8_t>(), levels.nbytes()})}});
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

}  // namespace headwise::inspect
