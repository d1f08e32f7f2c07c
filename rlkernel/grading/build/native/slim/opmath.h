// Stands in for ATen/OpMathType.h.
#pragma once

#include "base.h"

namespace at {
inline namespace slim {

template <class T>
using opmath_type = std::conditional_t<std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>, float, T>;

}  // namespace slim
}  // namespace at
