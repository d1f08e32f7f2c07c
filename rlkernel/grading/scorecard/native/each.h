// `each(count, body)` runs body(0) to body(count - 1): as a kernel under nvcc, and as a loop otherwise.
#include <torch/extension.h>

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_runtime.h>
#define BODY __device__ void operator()(int i) const
#define HELPER __device__ inline

template <class Body> __global__ void each_kernel(int count, Body body) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) body(i);
}

template <class Body> void each(int count, Body body, cudaStream_t stream = 0) {
  each_kernel<<<(count + 255) / 256, 256, 0, stream>>>(count, body);
}
#else
#define BODY void operator()(int i) const
#define HELPER inline

template <class Body> void each(int count, Body body) {
  for (int i = 0; i < count; ++i) body(i);
}
#endif

inline float* floats(const torch::Tensor& tensor) { return tensor.data_ptr<float>(); }
