#include "each.h"

// Declared here, since some toolkits lack cuBLAS's headers. PyTorch has already loaded the library.
extern "C" int cublasCreate_v2(void** handle);
extern "C" int cublasSgemm_v2(void* handle, int transpose_a, int transpose_b, int m, int n, int k, const float* alpha,
                              const float* a, int lda, const float* b, int ldb, const float* beta, float* c, int ldc);

torch::Tensor square_product(torch::Tensor a, torch::Tensor b) {
  static void* handle = nullptr;
  if (!handle) TORCH_CHECK(cublasCreate_v2(&handle) == 0, "cublasCreate failed");
  auto out = torch::empty_like(a);
  const int n = a.size(0);
  const float one = 1, zero = 0;
  // cuBLAS is column-major, so the operands swap.
  int status = cublasSgemm_v2(handle, 0, 0, n, n, n, &one, floats(b), n, floats(a), n, &zero, floats(out), n);
  TORCH_CHECK(status == 0, "cublasSgemm failed");
  return out;
}
