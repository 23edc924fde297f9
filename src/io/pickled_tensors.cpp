#include "io/pickled_tensors.h"

#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <set>
#include <utility>

#include "io/json.h"
#include "io/pickle.h"

namespace headwise::io {
namespace {

using Kind = PickleValue::Kind;

constexpr std::size_t kDeepestPickle = 256;
constexpr std::size_t kMostTensorDimensions = 64;
/// The bytes of all names on the way to the tensors. Sharing can make a small file name billions.
constexpr std::int64_t kMostNameBytes = std::int64_t{1} << 26;

constexpr std::array kPickledTypes{
    at::kFloat,  at::kDouble, at::kHalf,   at::kBFloat16,     at::kFloat8_e4m3fn, at::kFloat8_e5m2,
    at::kLong,   at::kInt,    at::kShort,  at::kChar,         at::kByte,          at::kBool,
    at::kUInt16, at::kUInt32, at::kUInt64, at::kComplexFloat, at::kComplexDouble};

/// A JSON string is also a Python string, whatever the text holds.
std::string in_python(const std::string& text) {
  return Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

bool has_key(const PickleValue* dict, std::string_view key) {
  return dict != nullptr && std::ranges::any_of(dict->keys_and_values, [&](const PickleValue* x) {
           return x->text == key;
         });
}

/// Where a value lies: its dotted name, and the Python that leads there from the root.
struct Place {
  std::string name;
  std::string python;
};

class TensorFinder {
 public:
  TensorFinder(const ReadStorage& read_storage, const std::filesystem::path& path)
      : read_storage_(read_storage), path_(path) {}

  std::map<std::string, at::Tensor> find(const PickleValue& root) {
    visit(root, {});
    if (model_) {
      TORCH_CHECK(!found_.empty(), path_.string(), " holds a whole pickled model",
                  model_->name.empty() ? "" : " as " + brief(model_->name),
                  ", and not just its weights. Where the model's class can be imported, ",
                  python_that_converts(path_, model_->python + ".state_dict()"));
    }
    return std::move(found_);
  }

 private:
  void visit(const PickleValue& value, const Place& place) {
    // A value that holds no tensor is visited once, and one that holds itself is not entered again.
    if (!closed_.insert(&value).second) {
      return;
    }
    TORCH_CHECK(++depth_ <= kDeepestPickle, path_.string(), " is nested more than ", kDeepestPickle,
                " levels deep");
    const std::size_t before = found_.size();
    const std::string_view function =
        value.kind == Kind::Call ? std::string_view(value.callable->text) : "";
    if (function.starts_with("torch._utils._rebuild") ||
        function.starts_with("torch._tensor._rebuild")) {
      visit_tensor(function, *value.arguments, place);
    } else if (function.starts_with("torch.jit._pickle.")) {  // these only give a type to a value
      visit(item(*value.arguments, 0, place), place);
    } else {
      visit_contents(value, place);
    }
    --depth_;
    if (found_.size() > before) {
      closed_.erase(&value);
    }
  }

  void visit_contents(const PickleValue& value, const Place& place, bool attributes = false) {
    // The tensors inside a module or an optimizer are not under the names of its state dict.
    const bool is_module = has_key(value.state, "_modules") && has_key(value.state, "_parameters");
    if (is_module || has_key(value.state, "param_groups")) {
      model_ = is_module && !model_ ? place : model_;
      return;
    }
    for (std::size_t i = 0; i < value.items.size(); ++i) {
      visit(*value.items[i], inside(place, {Kind::Integer, static_cast<std::int64_t>(i)}, false));
    }
    for (std::size_t i = 0; i < value.keys_and_values.size(); i += 2) {
      const PickleValue& key = *value.keys_and_values[i];
      if (key.kind == Kind::Text || key.kind == Kind::Integer || key.kind == Kind::Float) {
        visit(*value.keys_and_values[i + 1], inside(place, key, attributes));
      }
    }
    if (value.arguments != nullptr) {  // such as the fields of a named tuple
      visit(*value.arguments, place);
    }
    if (value.state != nullptr && !attributes) {
      value.state->kind == Kind::Collection
          ? visit_contents(*value.state, place, /*attributes=*/true)
          : visit(*value.state, place);
    }
  }

  Place inside(const Place& place, const PickleValue& key, bool is_attribute) {
    const bool is_text = key.kind == Kind::Text;
    const std::string name = key.kind == Kind::Integer ? std::to_string(key.integer) : key.text;
    name_bytes_ += std::ssize(place.name) + std::ssize(name) + 1;
    TORCH_CHECK(name_bytes_ <= kMostNameBytes, path_.string(), " has more than ", kMostNameBytes,
                " bytes of names");
    const std::string subscript = "[" + (is_text ? in_python(name) : name) + "]";
    return {place.python.empty() ? name : place.name + "." + name,
            place.python + (is_attribute ? ".__dict__" : "") + subscript};
  }

  void visit_tensor(std::string_view function, const PickleValue& arguments, const Place& place) {
    function.remove_prefix(function.rfind('.') + 1);
    if (function.starts_with("_rebuild_parameter")) {
      visit(item(arguments, 0, place), place);
      return;
    }
    const PickleValue* own = &arguments;
    if (function == "_rebuild_from_type_v2") {  // a subclass, or a tensor with attributes
      function = item(arguments, 0, place).text;
      function.remove_prefix(function.rfind('.') + 1);
      own = &item(arguments, 2, place);
    }
    const std::string name = place.python.empty() ? "0" : place.name;
    TORCH_CHECK(function == "_rebuild_tensor_v2" || function == "_rebuild_tensor_v3",
                path_.string(), ": ", brief(name), " is made by ", brief(function),
                ", and only dense tensors that hold data can be read");
    const bool is_new = found_.emplace(name, tensor(*own, function.ends_with("v3"), place)).second;
    TORCH_CHECK(is_new, path_.string(), " has two tensors called ", brief(name));
  }

  /// The arguments are the storage, offset, sizes, strides, two that do not matter here, a type if
  /// the storage has none, and perhaps flags.
  at::Tensor tensor(const PickleValue& arguments, bool has_type, const Place& place) {
    const PickleValue& id =
        item(item(arguments, 0, place), 0, place);  // "storage", class, key, ...
    const at::ScalarType type =
        type_of(has_type ? item(arguments, 6, place) : item(id, 1, place), place);
    const at::Tensor elements = storage(item(id, 2, place).text, type);
    const std::int64_t offset = count(item(arguments, 1, place), place);
    const at::DimVector sizes = counts(item(arguments, 2, place), place);
    const at::DimVector strides = counts(item(arguments, 3, place), place);
    require(sizes.size() == strides.size(), place);

    std::uint64_t last = offset;
    std::int64_t bytes = elements.element_size();
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
      const std::int64_t size = std::max<std::int64_t>(sizes[dim], 1);
      std::int64_t span = 0;
      require(!c10::mul_overflows(bytes, size, &bytes) &&
                  !c10::mul_overflows(size - 1, strides[dim], &span) &&
                  !c10::add_overflows(last, static_cast<std::uint64_t>(span), &last),
              place);
    }
    if (std::ranges::count(sizes, 0) > 0) {
      return elements.new_empty(sizes);
    }
    require(std::cmp_less(last, elements.numel()), place);
    at::Tensor view = elements.as_strided(sizes, strides, offset);
    const std::size_t flags = has_type ? 7 : 6;
    if (arguments.items.size() > flags) {  // it was a lazy conjugate or negation
      require(arguments.items[flags]->keys_and_values.size() <= 4, place);
      view = has_key(arguments.items[flags], "conj") ? view.conj() : view;
      view = has_key(arguments.items[flags], "neg") ? view._neg_view() : view;
    }
    return view;
  }

  at::Tensor storage(const std::string& key, at::ScalarType type) {
    at::Tensor& bytes = storages_[key];
    if (!bytes.defined()) {
      bytes = read_storage_(key);
    }
    at::Tensor& elements = typed_storages_[{key, type}];
    if (!elements.defined()) {
      const auto size = static_cast<std::int64_t>(at::elementSize(type));
      // A bool that is neither 0 nor 1 would be undefined behaviour.
      elements = type == at::kBool ? bytes.ne(0)
                                   : bytes.narrow(0, 0, bytes.numel() / size * size).view(type);
    }
    return elements;
  }

  /// `global` is a class such as torch.FloatStorage, or a type such as torch.uint16.
  at::ScalarType type_of(const PickleValue& global, const Place& place) const {
    const auto* found = std::ranges::find_if(kPickledTypes, [&](at::ScalarType type) {
      return global.text == c10::str("torch.", type, "Storage") ||
             global.text == c10::str("torch.", c10::getDtypeNames(type).first);
    });
    TORCH_CHECK(found != kPickledTypes.end(), path_.string(), ": ", brief(place.name),
                " has the type ", brief(global.text), ", which is not supported");
    return *found;
  }

  void require(bool holds, const Place& place) const {
    TORCH_CHECK(holds, path_.string(), " is damaged: the tensor ", brief(place.name),
                " is not described in full, or does not lie within its data");
  }

  const PickleValue& item(const PickleValue& list, std::size_t index, const Place& place) const {
    require(index < list.items.size(), place);
    return *list.items[index];
  }

  std::int64_t count(const PickleValue& value, const Place& place) const {
    require(value.kind == Kind::Integer && value.integer >= 0, place);
    return value.integer;
  }

  at::DimVector counts(const PickleValue& list, const Place& place) const {
    require(list.kind == Kind::Collection && list.items.size() <= kMostTensorDimensions, place);
    at::DimVector numbers;
    for (const PickleValue* each : list.items) {
      numbers.push_back(count(*each, place));
    }
    return numbers;
  }

  const ReadStorage& read_storage_;
  const std::filesystem::path& path_;
  std::map<std::string, at::Tensor> found_;
  std::map<std::string, at::Tensor> storages_;
  std::map<std::pair<std::string, at::ScalarType>, at::Tensor> typed_storages_;
  std::set<const PickleValue*> closed_;
  std::optional<Place> model_;  // the first module
  std::size_t depth_ = 0;
  std::int64_t name_bytes_ = 0;
};

}  // namespace

std::map<std::string, at::Tensor> pickled_tensors(std::string_view pickle,
                                                  const ReadStorage& read_storage,
                                                  const std::filesystem::path& path) {
  return TensorFinder(read_storage, path).find(*parse_pickle(pickle, path.string()).root);
}

std::string python_that_converts(const std::filesystem::path& path, const std::string& change) {
  const auto copy = std::filesystem::path(path).replace_extension(".weights.pt");
  return c10::str("this Python converts it; run it only if you trust the file:\n",
                  "  import torch; torch.save(torch.load(", in_python(path.string()),
                  ", map_location=\"cpu\", weights_only=False)", change, ", ",
                  in_python(copy.string()), ")");
}

}  // namespace headwise::io
