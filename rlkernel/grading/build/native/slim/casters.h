// Converts between Python objects and C++ values, as pybind11 does. A type without a Caster does not compile.
#pragma once

#include "boxing.h"

namespace rlkernel::python {

template <class T, class = void>
struct Caster;

template <class T>
using CasterOf = Caster<std::decay_t<T>>;

template <class T>
struct Caster<T, std::enable_if_t<std::is_arithmetic_v<T> && !std::is_same_v<T, char>>> {
  using Whole = std::conditional_t<std::is_same_v<T, bool>, bool, std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>;
  using Wide = std::conditional_t<std::is_floating_point_v<T>, double, Whole>;
  static constexpr const char* type = std::is_floating_point_v<T> ? "float" : std::is_same_v<T, bool> ? "bool" : "int";
  T value{};

  bool load(Object* object, bool convert) {
    Wide wide{};
    if (!python::load(object, convert, wide)) return false;
    value = static_cast<T>(wide);
    return std::is_floating_point_v<T> || static_cast<Wide>(value) == wide;
  }

  static Object* cast(T number) {
    if constexpr (std::is_same_v<Wide, uint64_t>) {
      return make_unsigned(number);
    } else {
      return make(Argument(static_cast<Wide>(number)));
    }
  }
};

// pybind11 takes a `float*` for a pointer to one number.
template <class T>
struct Caster<T*, std::enable_if_t<std::is_arithmetic_v<T> && !std::is_same_v<std::remove_const_t<T>, char>>> {
  static constexpr const char* type = CasterOf<T>::type;
  CasterOf<T> number;
  T* value = &number.value;

  bool load(Object* object, bool convert) { return number.load(object, convert); }
};

template <>
struct Caster<at::Tensor> {
  static constexpr const char* type = "Tensor";
  at::Tensor value;

  bool load(Object* object, bool) {
    Handle handle{};
    return load_tensor(object, handle) && (value = at::Tensor::adopt(handle), true);
  }

  static Object* cast(const at::Tensor& tensor) { return make(Argument(tensor)); }
};

template <>
struct Caster<c10::Scalar> {
  static Object* cast(const c10::Scalar& scalar) { return make(scalar.boxed()); }
};

template <class T>
struct Caster<T, std::enable_if_t<std::is_same_v<T, std::nullopt_t> || std::is_null_pointer_v<T>>> {
  static Object* cast(T) { return make(Argument()); }
};

template <class T>
struct Caster<std::optional<T>> {
  static constexpr const char* type = CasterOf<T>::type;
  CasterOf<T> inner;
  std::optional<T> value;

  bool load(Object* object, bool convert) {
    return is_none(object) || (inner.load(object, convert) && (value.emplace(std::move(inner.value)), true));
  }

  static Object* cast(const std::optional<T>& given) { return given ? CasterOf<T>::cast(*given) : make(Argument()); }
};

template <>
struct Caster<const char*> {
  static Object* cast(const char* text) { return make(Argument(Value::Text, text, strlen(text))); }
};

#ifdef RLKERNEL_WITH_STRING
template <>
struct Caster<std::string> {
  static constexpr const char* type = "str";
  std::string value;

  bool load(Object* object, bool) {
    const char* text;
    size_t size;
    return load_text(object, text, size) && (value.assign(text, size), true);
  }

  static Object* cast(const std::string& text) { return make(Argument(Value::Text, text.data(), text.size())); }
};
#endif

struct Items {
  explicit Items(Object* object) : tuple(items(object, count)) {}
  Items(const Items&) = delete;
  ~Items() { drop(tuple); }

  size_t count = 0;
  Object* tuple;
};

template <size_t I, class T>
struct Slot {
  CasterOf<T> caster;
};

// A caster for each of several types.
template <class Indices, class... Ts>
struct Slots;

template <size_t... I, class... Ts>
struct Slots<std::index_sequence<I...>, Ts...> : Slot<I, Ts>... {
  template <class Get>
  bool load([[maybe_unused]] Get get, [[maybe_unused]] bool convert) {
    return (Slot<I, Ts>::caster.load(get(I), convert) && ...);
  }

  template <class Callable>
  decltype(auto) apply(Callable&& callable) {
    return callable(static_cast<Ts&&>(Slot<I, Ts>::caster.value)...);
  }

  template <class Tuple>
  static Object* cast(const Tuple& parts) {
    Object* tuple = make_sequence(sizeof...(Ts), true);
    (put(tuple, I, CasterOf<Ts>::cast(std::get<I>(parts))), ...);
    return tuple;
  }
};

template <class Tuple, class... Ts>
struct TupleCaster {
  using Parts = Slots<std::index_sequence_for<Ts...>, Ts...>;
  static constexpr const char* type = "tuple";
  Tuple value;

  bool load(Object* object, bool convert) {
    Items given(object);
    Parts parts;
    if (!given.tuple || given.count != sizeof...(Ts)) return false;
    if (!parts.load([&](size_t index) { return item(given.tuple, index); }, convert)) return false;
    value = parts.apply([](auto&&... loaded) { return Tuple(std::move(loaded)...); });
    return true;
  }

  static Object* cast(const Tuple& tuple) { return Parts::cast(tuple); }
};

template <class A, class B>
struct Caster<std::pair<A, B>> : TupleCaster<std::pair<A, B>, A, B> {};

#ifdef RLKERNEL_WITH_TUPLE
template <class... Ts>
struct Caster<std::tuple<Ts...>> : TupleCaster<std::tuple<Ts...>, Ts...> {};
#endif

#ifdef RLKERNEL_WITH_VECTOR
template <class T>
struct Caster<std::vector<T>> {
  static constexpr const char* type = "list";
  std::vector<T> value;

  bool load(Object* object, bool convert) {
    Items given(object);
    for (size_t index = 0; index < given.count; ++index) {
      CasterOf<T> element;
      if (!element.load(item(given.tuple, index), convert)) return false;
      value.push_back(std::move(element.value));
    }
    return given.tuple;
  }

  static Object* cast(const std::vector<T>& vector) {
    Object* list = make_sequence(vector.size(), false);
    for (size_t index = 0; index < vector.size(); ++index) put(list, index, CasterOf<T>::cast(vector[index]));
    return list;
  }
};

template <>
struct Caster<c10::IntArrayRef> {
  static constexpr const char* type = "list";
  Caster<std::vector<int64_t>> numbers;
  c10::IntArrayRef value;

  bool load(Object* object, bool) {
    return is_tuple_or_list(object) && numbers.load(object, false) && (value = numbers.value, true);
  }
};
#endif

}  // namespace rlkernel::python
