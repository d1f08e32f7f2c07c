// Stands in for ATen/AccumulateType.h.
#pragma once

#include "base.h"

namespace at {
inline namespace slim {

template <class T, bool is_cuda>
using acc_type = std::conditional_t<
    std::is_integral_v<T>,
    std::conditional_t<std::is_same_v<T, bool>, bool, int64_t>,
    std::conditional_t<std::is_same_v<T, double> || (std::is_same_v<T, float> && !is_cuda), double, float>>;

}  // namespace slim
}  // namespace at
