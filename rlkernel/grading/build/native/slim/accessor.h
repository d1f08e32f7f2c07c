// Indexing into a tensor's memory: at::TensorAccessor and the packed kind that a kernel takes by value.
#pragma once

#include "array_ref.h"

namespace at {
inline namespace slim {

template <class T>
struct DefaultPtrTraits {
  using PtrType = T*;
};

#ifdef __CUDACC__
template <class T>
struct RestrictPtrTraits {
  using PtrType = T* __restrict__;
};
#endif

template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
class TensorAccessor {
 public:
  using PtrType = typename Traits<T>::PtrType;

  C10_HOST_DEVICE TensorAccessor(PtrType data, const Index* sizes, const Index* strides)
      : data_(data), sizes_(sizes), strides_(strides) {}

  C10_HOST_DEVICE Index size(Index dim) const { return sizes_[dim]; }
  C10_HOST_DEVICE Index stride(Index dim) const { return strides_[dim]; }
  C10_HOST_DEVICE PtrType data() const { return data_; }

  using Part = std::conditional_t<N == 1, T&, TensorAccessor<T, N - 1, Traits, Index>>;
  using ConstPart = std::conditional_t<N == 1, const T&, const TensorAccessor<T, N - 1, Traits, Index>>;
  C10_HOST_DEVICE Part operator[](Index index) { return part(index); }
  C10_HOST_DEVICE ConstPart operator[](Index index) const { return part(index); }

 private:
  C10_HOST_DEVICE Part part(Index index) const {
    if constexpr (N == 1) {
      return data_[strides_[0] * index];
    } else {
      return Part(data_ + strides_[0] * index, sizes_ + 1, strides_ + 1);
    }
  }

  PtrType data_;
  const Index* sizes_;
  const Index* strides_;
};

template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
class GenericPackedTensorAccessor {
  using View = TensorAccessor<T, N, Traits, Index>;

 public:
  using PtrType = typename Traits<T>::PtrType;

  GenericPackedTensorAccessor(PtrType data, const int64_t* sizes, const int64_t* strides) : data_(data) {
    for (size_t dim = 0; dim < N; ++dim) {
      sizes_[dim] = sizes[dim];
      strides_[dim] = strides[dim];
    }
  }

  C10_HOST_DEVICE Index size(Index dim) const { return sizes_[dim]; }
  C10_HOST_DEVICE Index stride(Index dim) const { return strides_[dim]; }
  C10_HOST_DEVICE PtrType data() const { return data_; }
  C10_DEVICE typename View::Part operator[](Index index) { return View(data_, sizes_, strides_)[index]; }
  C10_DEVICE typename View::ConstPart operator[](Index index) const { return View(data_, sizes_, strides_)[index]; }

 private:
  PtrType data_;
  Index sizes_[N];
  Index strides_[N];
};

template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor32 = GenericPackedTensorAccessor<T, N, Traits, int32_t>;
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor64 = GenericPackedTensorAccessor<T, N, Traits, int64_t>;

}  // namespace slim
}  // namespace at
