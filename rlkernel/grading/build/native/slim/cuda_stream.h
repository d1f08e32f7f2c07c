// Stands in for c10/cuda/CUDAStream.h.
#pragma once

#include "cuda_functions.h"

namespace c10::cuda {
inline namespace slim {

class CUDAStream {
 public:
  explicit CUDAStream(const rlkernel::Stream& stream) : stream_(stream) {}

  operator cudaStream_t() const { return stream_.raw; }
  cudaStream_t stream() const { return stream_.raw; }
  int64_t id() const { return stream_.id; }
  DeviceIndex device_index() const { return stream_.device; }
  Device device() const { return Device(kCUDA, stream_.device); }
  void synchronize() const { stream_synchronize(stream_.raw); }
  bool operator==(const CUDAStream& other) const { return id() == other.id() && device_index() == other.device_index(); }
  bool operator!=(const CUDAStream& other) const { return !(*this == other); }

  const rlkernel::Stream& boxed() const { return stream_; }

 private:
  rlkernel::Stream stream_;
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex device = -1) { return CUDAStream(rlkernel::current_stream(device)); }
inline CUDAStream getDefaultCUDAStream(DeviceIndex device = -1) { return CUDAStream(rlkernel::default_stream(device)); }
inline CUDAStream getStreamFromPool(bool high_priority = false, DeviceIndex device = -1) {
  return CUDAStream(rlkernel::pooled_stream(high_priority, device));
}
// PyTorch reads a number as a priority, not as a flag.
CUDAStream getStreamFromPool(int priority, DeviceIndex device = -1) = delete;
inline void setCurrentCUDAStream(CUDAStream stream) { rlkernel::set_current_stream(stream.boxed()); }

}  // namespace slim
}  // namespace c10::cuda
