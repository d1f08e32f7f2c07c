// Stands in for c10/cuda/CUDAException.h.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "checks.h"

#define C10_CUDA_CHECK(EXPR)                                                                 \
  do {                                                                                       \
    const cudaError_t __err = EXPR;                                                          \
    ::rlkernel::check_cuda(static_cast<int32_t>(__err), __FILE__, __func__, __LINE__);       \
  } while (0)

#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
