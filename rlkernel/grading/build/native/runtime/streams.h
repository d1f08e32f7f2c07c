// Streams, guards and handles: each is PyTorch's own.
#pragma once

#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGuard.h>

#include "tensors.h"

namespace rlkernel {
namespace {

Stream plain(const c10::cuda::CUDAStream& stream) { return {stream.stream(), stream.id(), stream.device_index()}; }

c10::cuda::CUDAStream real(const Stream& stream) {
  return c10::cuda::CUDAStream::unpack3(stream.id, stream.device, c10::kCUDA);
}

}  // namespace

Stream current_stream(int8_t device) { return plain(c10::cuda::getCurrentCUDAStream(device)); }
Stream default_stream(int8_t device) { return plain(c10::cuda::getDefaultCUDAStream(device)); }
Stream pooled_stream(bool urgent, int8_t device) { return plain(c10::cuda::getStreamFromPool(urgent, device)); }
void set_current_stream(const Stream& stream) { c10::cuda::setCurrentCUDAStream(real(stream)); }
Scope* enter_cuda_device(Place device) { return new Held<c10::cuda::CUDAGuard>(real(device)); }
Scope* enter_stream(const Stream& stream) { return new Held<c10::cuda::CUDAStreamGuard>(real(stream).unwrap()); }
int8_t current_device() { return c10::cuda::current_device(); }
int8_t device_count() { return c10::cuda::device_count(); }
void set_device(int8_t device) { c10::cuda::set_device(device); }
cudaDeviceProp* device_properties(int8_t device) { return at::cuda::getDeviceProperties(device); }
cublasContext* cublas_handle() { return at::cuda::getCurrentCUDABlasHandle(); }
cublasLtContext* cublas_lt_handle() { return at::cuda::getCurrentCUDABlasLtHandle(); }

void check_cuda(int32_t error, const char* file, const char* function, uint32_t line) {
  c10::cuda::c10_cuda_check_implementation(error, file, function, line, true);
}

}  // namespace rlkernel
