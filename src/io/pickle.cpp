#include "io/pickle.h"

#include <c10/util/Exception.h>
#include <torch/csrc/jit/serialization/pickler_helper.h>

#include <bit>
#include <cstring>
#include <map>

#include "io/json.h"

namespace headwise::io {
namespace {

constexpr std::int64_t kMostInstructions = 1 << 23;
constexpr std::size_t kLongestText = 4096;

/// The pickle machine: a stack of values, marks in that stack, and a memo of values to use again.
class Unpickler {
 public:
  Unpickler(std::string_view bytes, const std::string& source) : rest_(bytes), source_(source) {}

  Pickle run() {
    for (std::int64_t count = 0; pickle_.root == nullptr; ++count) {
      TORCH_CHECK(count < kMostInstructions, source_, " has a pickle of more than ",
                  kMostInstructions, " instructions");
      execute(static_cast<Op>(take(1)[0]));
    }
    return std::move(pickle_);
  }

 private:
  using Op = torch::jit::PickleOpCode;
  using Kind = PickleValue::Kind;
  using Values = std::vector<const PickleValue*>;

  /// Scalars are pushed here. `build` makes values of values, and `rearrange` makes none.
  void execute(Op op) {
    switch (op) {
      case Op::NONE:
        return push({});
      case Op::NEWFALSE:
        return push_integer(0);
      case Op::NEWTRUE:
        return push_integer(1);
      case Op::BININT1:
        return push_integer(static_cast<std::int64_t>(number(1)));
      case Op::BININT2:
        return push_integer(static_cast<std::int64_t>(number(2)));
      case Op::BININT:
        return push_signed(4);
      case Op::LONG1:
        return push_signed(number(1));
      case Op::LONG4:
        return push_signed(number(4));
      case Op::SHORT_BINUNICODE:
      case Op::SHORT_BINSTRING:
        return push_text(number(1));
      case Op::BINUNICODE:
      case Op::BINSTRING:
        return push_text(number(4));
      case Op::BINUNICODE8:
        return push_text(number(8));
      case Op::BINFLOAT:  // the one number that is big-endian
        return push({.kind = Kind::Float,
                     .text = Json(std::bit_cast<double>(__builtin_bswap64(number(8)))).dump()});
      case Op::SHORT_BINBYTES:
        return push_other(number(1));
      case Op::BINBYTES:
        return push_other(number(4));
      case Op::BINBYTES8:
        return push_other(number(8));
      default:
        return static_cast<char>(op) == kByteArray ? push_other(number(8)) : build(op);
    }
  }

  void build(Op op) {
    switch (op) {
      case Op::EMPTY_TUPLE:
      case Op::EMPTY_LIST:
      case Op::EMPTY_DICT:
      case Op::EMPTY_SET:
        return push_collection({});
      case Op::TUPLE1:
        return push_collection(pop(1));
      case Op::TUPLE2:
        return push_collection(pop(2));
      case Op::TUPLE3:
        return push_collection(pop(3));
      case Op::TUPLE:
      case Op::FROZENSET:
        return push_collection(pop_to_mark());
      case Op::APPEND:
        return add(&PickleValue::items, pop(1));
      case Op::APPENDS:
      case Op::ADDITEMS:
        return add(&PickleValue::items, pop_to_mark());
      case Op::SETITEM:
        return add(&PickleValue::keys_and_values, pop(2));
      case Op::SETITEMS:
        return add(&PickleValue::keys_and_values, pop_to_mark());
      case Op::GLOBAL: {
        const std::string_view module = line();
        return push_global(module, line());
      }
      case Op::STACK_GLOBAL: {
        const Values names = pop(2);
        return push_global(names[0]->text, names[1]->text);
      }
      case Op::REDUCE:
      case Op::NEWOBJ:
        return push_call(pop(2));
      case Op::NEWOBJ_EX:
        return push_call(pop(3));
      case Op::BUILD:
        top().state = pop(1)[0];  // the right side comes first
        return;
      case Op::BINPERSID:
        return push({.kind = Kind::Persistent, .items = pop(1)});
      default:
        return rearrange(op);
    }
  }

  void rearrange(Op op) {
    switch (op) {
      case Op::PROTO:
        take(1);
        return;
      case Op::FRAME:
        take(8);
        return;
      case Op::MARK:
        return marks_.push_back(stack_.size());
      case Op::POP:
        pop(1);
        return;
      case Op::POP_MARK:
        pop_to_mark();
        return;
      case Op::BINPUT:
        return remember(number(1));
      case Op::LONG_BINPUT:
        return remember(number(4));
      case Op::MEMOIZE:
        return remember(memo_.size());
      case Op::BINGET:
        return recall(number(1));
      case Op::LONG_BINGET:
        return recall(number(4));
      case Op::STOP:
        pickle_.root = &top();
        return;
      default:
        require(false, "has an instruction that is not known");
    }
  }

  void require(bool holds, const char* fault) const {
    TORCH_CHECK(holds, source_, " is damaged: its pickle ", fault);
  }

  std::string_view take(std::uint64_t count) {
    require(count <= rest_.size(), "ends too early");
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }

  std::string_view line() {
    const std::string_view text = take(rest_.find('\n'));
    take(1);
    return text;
  }

  /// Little-endian, of up to 8 bytes.
  std::uint64_t number(std::size_t bytes) {
    std::uint64_t value = 0;
    std::memcpy(&value, take(bytes).data(), bytes);
    return value;
  }

  void push(PickleValue value) { stack_.push_back(&pickle_.values.emplace_back(std::move(value))); }
  void push_integer(std::int64_t value) { push({.kind = Kind::Integer, .integer = value}); }
  void push_collection(Values items) {
    push({.kind = Kind::Collection, .items = std::move(items)});
  }

  void push_other(std::uint64_t bytes) {
    take(bytes);
    push({});
  }

  void push_signed(std::uint64_t bytes) {
    if (bytes > sizeof(std::int64_t)) {
      push_other(bytes);
      return;
    }
    const std::uint64_t unused_bits = (64 - 8 * bytes) % 64;
    push_integer(static_cast<std::int64_t>(number(bytes) << unused_bits) >> unused_bits);
  }

  void push_text(std::uint64_t bytes) {
    if (bytes > kLongestText) {
      push_other(bytes);
    } else {
      push({.kind = Kind::Text, .text = std::string(take(bytes))});
    }
  }

  void push_global(std::string_view module, std::string_view name) {
    constexpr std::size_t kLongestName = 100;  // or repeating one would fill the memory
    push({.kind = Kind::Global,
          .text = c10::str(module.substr(0, kLongestName), ".", name.substr(0, kLongestName))});
  }

  void push_call(const Values& parts) {
    push({.kind = Kind::Call, .callable = parts[0], .arguments = parts[1]});
  }

  PickleValue& top() {
    require(!stack_.empty(), "uses a value that it does not have");
    return *stack_.back();
  }

  Values pop(std::size_t count) {
    require(count <= stack_.size(), "uses a value that it does not have");
    Values values(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return values;
  }

  Values pop_to_mark() {
    require(!marks_.empty(), "uses a mark that it does not have");
    const std::size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }

  void add(Values PickleValue::* list, const Values& values) {
    Values& target = top().*list;
    target.insert(target.end(), values.begin(), values.end());
    require(top().keys_and_values.size() % 2 == 0, "has a key without a value");
  }

  void remember(std::uint64_t index) { memo_[index] = &top(); }

  void recall(std::uint64_t index) {
    require(memo_.contains(index), "uses a value that it does not have");
    stack_.push_back(memo_[index]);
  }

  static constexpr char kByteArray = '\x96';  // of protocol 5, which LibTorch does not list

  std::string_view rest_;
  const std::string& source_;
  Pickle pickle_;
  std::vector<PickleValue*> stack_;
  std::vector<std::size_t> marks_;
  std::map<std::uint64_t, PickleValue*> memo_;
};

}  // namespace

Pickle parse_pickle(std::string_view bytes, const std::string& source) {
  return Unpickler(bytes, source).run();
}

}  // namespace headwise::io
