// How the generated operators pass their arguments to the dispatcher, and take its results.
#pragma once

#include "tensor.h"

namespace rlkernel {

struct Argument : Value {
  Argument() : Value() {}
  Argument(bool flag) : Value() { kind = Bool, integer = flag; }
  Argument(int64_t number) : Value() { kind = Int, integer = number; }
  Argument(double number) : Value() { kind = Double, real = number; }
  Argument(c10::ScalarType type) : Argument(static_cast<int64_t>(type)) {}
  Argument(c10::Layout layout) : Argument(static_cast<int64_t>(layout)) {}
  Argument(c10::MemoryFormat format) : Argument(static_cast<int64_t>(format)) {}
  Argument(c10::Device place) : Value() { kind = Device, device = place.boxed(); }
  Argument(const c10::Scalar& scalar) : Value(scalar.boxed()) {}
  Argument(const at::Tensor& given) : Value() { kind = Tensor, tensor = given.boxed(); }
  Argument(at::Generator) : Value() {}
  Argument(c10::IntArrayRef list) : Argument(Ints, list.data(), list.size()) {}
  Argument(c10::ArrayRef<double> list) : Argument(Doubles, list.data(), list.size()) {}
  Argument(at::TensorList list) : Argument(Tensors, list.data(), list.size()) {}
  Argument(c10::OptionalIntArrayRef list) : Argument(list.has_value() ? Argument(*list) : Argument()) {}
#ifdef RLKERNEL_WITH_STRING_VIEW
  Argument(std::string_view text) : Argument(Text, text.data(), text.size()) {}
#endif
  template <class T>
  Argument(const std::optional<T>& given) : Argument(given ? Argument(*given) : Argument()) {}

  Argument(Kind list, const void* first, size_t count) : Value() { kind = list, items = first, size = count; }
};

using Arguments = std::initializer_list<Argument>;

template <class T>
T unbox(const Value& value) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    return at::Tensor::adopt(value.tensor);
  } else if constexpr (std::is_same_v<T, c10::Scalar>) {
    return c10::Scalar(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return value.real;
  } else if constexpr (!std::is_class_v<T>) {
    return static_cast<T>(value.integer);
  } else {
    T list;
    const Handle* handles = static_cast<const Handle*>(value.items);
    for (size_t index = 0; index < value.size; ++index) list.push_back(at::Tensor::adopt(handles[index]));
    free_list(value);
    return list;
  }
}

template <class Result>
struct Returning {
  static Result call(Operator& op, Arguments arguments) {
    Value result;
    rlkernel::call(op, arguments.begin(), arguments.size(), &result);
    if constexpr (!std::is_void_v<Result>) return unbox<Result>(result);
  }
};

#ifdef RLKERNEL_WITH_TUPLE
template <class... Parts>
struct Returning<std::tuple<Parts...>> {
  static std::tuple<Parts...> call(Operator& op, Arguments arguments) {
    Value results[sizeof...(Parts)];
    rlkernel::call(op, arguments.begin(), arguments.size(), results);
    return gather(results, std::index_sequence_for<Parts...>());
  }

  template <size_t... I>
  static std::tuple<Parts...> gather(const Value* results, std::index_sequence<I...>) {
    return {unbox<Parts>(results[I])...};
  }
};
#endif

// What torch::zeros and the other factories add to at::zeros.
inline at::Tensor variable(at::Tensor tensor, bool requires_grad) {
  if (requires_grad) tensor.set_requires_grad(true);
  return tensor;
}

// Holds one of PyTorch's guards.
class Guard {
 public:
  explicit Guard(Scope* scope) : scope_(scope) {}
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  ~Guard() { leave(scope_); }

 private:
  Scope* scope_;
};

}  // namespace rlkernel
