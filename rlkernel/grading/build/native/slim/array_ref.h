// Borrowed lists: c10::ArrayRef and c10::OptionalArrayRef.
#pragma once

#include "checks.h"

namespace c10 {
inline namespace slim {

template <class T>
class ArrayRef {
 public:
  using value_type = T;
  using iterator = const T*;
  using const_iterator = const T*;

  constexpr ArrayRef() = default;
  constexpr ArrayRef(const T& one) : data_(&one), size_(1) {}
  constexpr ArrayRef(const T* data, size_t size) : data_(data), size_(size) {}
  constexpr ArrayRef(const T* begin, const T* end) : data_(begin), size_(end - begin) {}
  constexpr ArrayRef(const std::initializer_list<T>& list) : ArrayRef(list.begin(), list.size()) {}
  template <size_t N>
  constexpr ArrayRef(const T (&array)[N]) : data_(array), size_(N) {}
#ifdef RLKERNEL_WITH_ARRAY
  template <size_t N>
  constexpr ArrayRef(const std::array<T, N>& array) : data_(array.data()), size_(N) {}
#endif
#ifdef RLKERNEL_WITH_VECTOR
  template <class Allocator>
  ArrayRef(const std::vector<T, Allocator>& vector) : data_(vector.data()), size_(vector.size()) {}
  std::vector<T> vec() const { return std::vector<T>(begin(), end()); }
#endif

  template <class U>
  std::enable_if_t<std::is_same_v<U, T>, ArrayRef>& operator=(U&& temporary) = delete;
  template <class U>
  std::enable_if_t<std::is_same_v<U, T>, ArrayRef>& operator=(std::initializer_list<U>) = delete;

  constexpr const T* data() const { return data_; }
  constexpr const T* begin() const { return data_; }
  constexpr const T* end() const { return data_ + size_; }
  constexpr size_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr const T& operator[](size_t index) const { return data_[index]; }
  const T& front() const { return at(0); }
  const T& back() const { return at(size_ - 1); }

  const T& at(size_t index) const {
    TORCH_CHECK(index < size_, "ArrayRef: invalid index Index = ", index, "; Length = ", size_);
    return data_[index];
  }

  ArrayRef slice(size_t start) const { return slice(start, start <= size_ ? size_ - start : 0); }
  ArrayRef slice(size_t start, size_t count) const {
    TORCH_CHECK(start + count <= size_, "ArrayRef: invalid slice, N = ", start, "; M = ", count, "; size = ", size_);
    return ArrayRef(data_ + start, count);
  }

  constexpr bool equals(ArrayRef other) const {
    size_t index = 0;
    while (index < size_ && size_ == other.size_ && data_[index] == other.data_[index]) ++index;
    return index == size_ && size_ == other.size_;
  }

 private:
  const T* data_ = nullptr;
  size_t size_ = 0;
};

template <class T>
bool operator==(ArrayRef<T> a, ArrayRef<T> b) { return a.equals(b); }
template <class T>
bool operator!=(ArrayRef<T> a, ArrayRef<T> b) { return !a.equals(b); }
#ifdef RLKERNEL_WITH_VECTOR
template <class T>
bool operator==(const std::vector<T>& a, ArrayRef<T> b) { return b.equals(a); }
template <class T>
bool operator!=(const std::vector<T>& a, ArrayRef<T> b) { return !b.equals(a); }
template <class T>
bool operator==(ArrayRef<T> a, const std::vector<T>& b) { return a.equals(b); }
template <class T>
bool operator!=(ArrayRef<T> a, const std::vector<T>& b) { return !a.equals(b); }
#endif

using IntArrayRef = ArrayRef<int64_t>;

inline void show(rlkernel::Message& out, IntArrayRef list) {
  show(out, "[");
  for (size_t index = 0; index < list.size(); ++index) {
    out.format(index ? ", %lld" : "%lld", static_cast<long long>(list[index]));
  }
  show(out, "]");
}
RLKERNEL_STREAMABLE(IntArrayRef)

template <class T>
class OptionalArrayRef {
 public:
  constexpr OptionalArrayRef() = default;
  constexpr OptionalArrayRef(std::nullopt_t) {}
  constexpr OptionalArrayRef(const T& one) : list_(one), present_(true) {}
  constexpr OptionalArrayRef(const std::initializer_list<T>& list) : list_(list), present_(true) {}
  template <class U, std::enable_if_t<std::is_convertible_v<U&&, ArrayRef<T>> && !std::is_convertible_v<U&&, T>, int> = 0>
  constexpr OptionalArrayRef(U&& list) : list_(static_cast<U&&>(list)), present_(true) {}

  constexpr bool has_value() const { return present_; }
  constexpr ArrayRef<T> operator*() const { return list_; }

 private:
  ArrayRef<T> list_;
  bool present_ = false;
};

using OptionalIntArrayRef = OptionalArrayRef<int64_t>;

}  // namespace slim
}  // namespace c10
