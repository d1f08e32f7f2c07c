// Stands in for torch/extension.h.
#pragma once

#include "all.h"
#include "binding.h"

namespace py = pybind11;

namespace torch {
inline namespace slim {

// The runtime translates exceptions for every function.
template <class Callable>
Callable wrap_pybind_function(Callable callable) { return callable; }

}  // namespace slim
}  // namespace torch
