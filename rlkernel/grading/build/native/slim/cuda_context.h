// Stands in for ATen/cuda/CUDAContext.h.
#pragma once

#include "cuda_checks.h"
#include "cuda_stream.h"

#ifdef RLKERNEL_WITH_CUBLAS
#include <cublasLt.h>
#endif

namespace at::cuda {
inline namespace slim {

inline cudaDeviceProp* getDeviceProperties(DeviceIndex device) { return rlkernel::device_properties(device); }
inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(current_device()); }
inline int warp_size() { return getCurrentDeviceProperties()->warpSize; }
inline bool is_available() { return device_count() > 0; }
inline cublasContext* getCurrentCUDABlasHandle() { return rlkernel::cublas_handle(); }
inline cublasLtContext* getCurrentCUDABlasLtHandle() { return rlkernel::cublas_lt_handle(); }

}  // namespace slim
}  // namespace at::cuda
