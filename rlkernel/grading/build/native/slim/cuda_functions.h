// Stands in for c10/cuda/CUDAFunctions.h.
#pragma once

#include "cuda_exception.h"
#include "options.h"

namespace c10::cuda {
inline namespace slim {

inline DeviceIndex current_device() { return rlkernel::current_device(); }
inline DeviceIndex device_count() { return rlkernel::device_count(); }
inline void set_device(DeviceIndex device) { rlkernel::set_device(device); }
inline void device_synchronize() { C10_CUDA_CHECK(cudaDeviceSynchronize()); }
inline void stream_synchronize(cudaStream_t stream) { C10_CUDA_CHECK(cudaStreamSynchronize(stream)); }

}  // namespace slim
}  // namespace c10::cuda
