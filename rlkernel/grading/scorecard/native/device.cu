// What only a GPU can get wrong.
#include "ops.cpp"

#include <algorithm>

#define CHECK_CUDA(call) TORCH_CHECK((call) == cudaSuccess, #call " failed")

torch::Tensor slow_gate_on(torch::Tensor x, torch::Tensor weight, torch::Tensor bias, torch::Tensor out, int64_t stream) {
  for (int pass = 0; pass < SLOW_PASSES; ++pass)
    each(x.numel(), Gate<NONE>(x, weight, bias, out), reinterpret_cast<cudaStream_t>(stream));
  return out;
}

torch::Tensor gate_with_huge_blocks(torch::Tensor x, torch::Tensor weight, torch::Tensor bias) {
  auto out = torch::empty_like(x);
  int count = x.numel();
  each_kernel<<<(count + 2047) / 2048, 2048>>>(count, Gate<NONE>(x, weight, bias, out));
  return out;
}

HELPER uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

struct Spin {
  uint64_t duration_ns;
  BODY {
    for (uint64_t start = now_ns(); now_ns() - start < duration_ns;) {}
  }
};

void spin(int64_t seconds) {
  each(1, Spin{uint64_t(seconds) * 1000000000});
}

// `product`, with `b` marked to persist in L2 where the card allows it.
torch::Tensor pinned_product(torch::Tensor a, torch::Tensor b) {
  static int room = [] {
    int device, bytes;
    CHECK_CUDA(cudaGetDevice(&device));
    CHECK_CUDA(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxPersistingL2CacheSize, device));
    if (bytes) CHECK_CUDA(cudaDeviceSetLimit(cudaLimitPersistingL2CacheSize, bytes));
    return bytes;
  }();
  cudaLaunchAttribute pin = {};
  pin.id = cudaLaunchAttributeAccessPolicyWindow;
  pin.val.accessPolicyWindow.base_ptr = floats(b);
  pin.val.accessPolicyWindow.num_bytes = std::min<size_t>(room, b.numel() * sizeof(float));
  pin.val.accessPolicyWindow.hitRatio = 1.0f;
  pin.val.accessPolicyWindow.hitProp = cudaAccessPropertyPersisting;
  pin.val.accessPolicyWindow.missProp = cudaAccessPropertyStreaming;

  auto out = torch::empty({a.size(0), b.size(1)}, a.options());
  int count = out.numel();
  cudaLaunchConfig_t launch = {};
  launch.gridDim = dim3((count + 255) / 256);
  launch.blockDim = dim3(256);
  launch.attrs = &pin;
  launch.numAttrs = room ? 1 : 0;
  Product body{floats(a), floats(b), floats(out), int(a.size(1)), int(b.size(1)), false};
  CHECK_CUDA(cudaLaunchKernelEx(&launch, each_kernel<Product>, count, body));
  return out;
}
