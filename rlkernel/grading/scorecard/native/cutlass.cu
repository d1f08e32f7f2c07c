#include <c10/cuda/CUDAStream.h>
#include <cutlass/gemm/device/gemm.h>

torch::Tensor square_product(torch::Tensor a, torch::Tensor b) {
  using Rows = cutlass::layout::RowMajor;
  using Gemm = cutlass::gemm::device::Gemm<float, Rows, float, Rows, float, Rows>;
  auto out = torch::empty_like(a);
  int n = a.size(0);
  float *left = a.data_ptr<float>(), *right = b.data_ptr<float>(), *result = out.data_ptr<float>();
  Gemm::Arguments arguments({n, n, n}, {left, n}, {right, n}, {result, n}, {result, n}, {1.0f, 0.0f});
  TORCH_CHECK(Gemm()(arguments, nullptr, c10::cuda::getCurrentCUDAStream()) == cutlass::Status::kSuccess);
  return out;
}
