// Stands in for c10/cuda/CUDAGuard.h.
#pragma once

#include "boxing.h"
#include "cuda_stream.h"

namespace c10::cuda {
inline namespace slim {

struct CUDAGuard : private rlkernel::Guard {
  explicit CUDAGuard(Device device) : Guard(rlkernel::enter_cuda_device(device.boxed())) {}
  explicit CUDAGuard(DeviceIndex index) : CUDAGuard(Device(kCUDA, index)) {}
};

struct OptionalCUDAGuard : private rlkernel::Guard {
  explicit OptionalCUDAGuard(std::optional<Device> device)
      : Guard(device ? rlkernel::enter_cuda_device(device->boxed()) : nullptr) {}
  explicit OptionalCUDAGuard(std::optional<DeviceIndex> index)
      : Guard(index ? rlkernel::enter_cuda_device(Device(kCUDA, *index).boxed()) : nullptr) {}
};

struct CUDAStreamGuard : private rlkernel::Guard {
  explicit CUDAStreamGuard(const CUDAStream& stream) : Guard(rlkernel::enter_stream(stream.boxed())) {}
};

}  // namespace slim
}  // namespace c10::cuda
