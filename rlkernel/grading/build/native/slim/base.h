// What every slim header needs. All slim types sit in inline namespaces called `slim`, so that their symbols
// never meet PyTorch's own, which the same process has loaded.
#pragma once

// PyTorch brings the C library's names too, so a kernel may use them and may not redefine them.
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <torch/headeronly/macros/Macros.h>

#include <cctype>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <initializer_list>
#include <iosfwd>
#include <limits>
#include <optional>
#include <type_traits>
#include <utility>

// From CUDA 13 on, Thrust brings these to every CUDA file that includes PyTorch.
#if defined(__CUDACC__) && __CUDACC_VER_MAJOR__ >= 13
#define RLKERNEL_WITH_THRUSTS_HEADERS
#include <cfloat>
namespace cuda {}
namespace thrust {}
#endif

#include "bridge.h"

// Written for each source file: the costly headers that its words call for, and the RLKERNEL_WITH_ macros.
#include <rlkernel_needs.h>

namespace detail {}

namespace c10 {
struct Half;
struct BFloat16;
using std::make_optional;
using std::nullopt;
using std::nullopt_t;
using std::optional;
}  // namespace c10
