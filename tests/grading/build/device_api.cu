// CUDA code in the styles that models write. It is valid with PyTorch's own headers too.
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <cooperative_groups.h>
#include <mma.h>
#include <torch/extension.h>

template <typename scalar_t>
__global__ void silu_kernel(const scalar_t* __restrict__ x, scalar_t* __restrict__ out, int64_t count) {
  const int64_t i = blockIdx.x * static_cast<int64_t>(blockDim.x) + threadIdx.x;
  if (i < count) out[i] = x[i] / (static_cast<scalar_t>(1) + exp(-x[i]));
}

__global__ void row_sum_kernel(const torch::PackedTensorAccessor32<float, 2, torch::RestrictPtrTraits> x,
                               torch::PackedTensorAccessor64<float, 1> out) {
  float sum = 0;
  for (int column = 0; column < x.size(1); ++column) sum += x[blockIdx.x][column];
  out[blockIdx.x] = max(sum, -std::numeric_limits<float>::infinity());
}

__global__ void tile_kernel(const half* a, float* c) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, row_major> right;
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, 0.0f);
  load_matrix_sync(left, a, 16);
  load_matrix_sync(right, a, 16);
  cooperative_groups::this_thread_block().sync();
  mma_sync(sum, left, right, sum);
  store_matrix_sync(c, sum, 16, mem_row_major);
}

torch::Tensor silu(torch::Tensor x) {
  TORCH_CHECK(x.is_cuda(), "x must be on a GPU, not on ", x.device());
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  auto out = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "silu", [&] {
    silu_kernel<scalar_t><<<(x.numel() + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), x.numel());
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

torch::Tensor row_sum(torch::Tensor x) {
  c10::cuda::CUDAGuard guard(x.device());
  auto out = torch::empty({x.size(0)}, x.options());
  auto stream = c10::cuda::getCurrentCUDAStream(x.get_device());
  row_sum_kernel<<<x.size(0), 1, 0, stream.stream()>>>(x.packed_accessor32<float, 2, torch::RestrictPtrTraits>(),
                                                       out.packed_accessor64<float, 1>());
  AT_CUDA_CHECK(cudaGetLastError());
  return out;
}

torch::Tensor square_tile(torch::Tensor a) {
  auto c = torch::empty({16, 16}, a.options().dtype(torch::kFloat32));
  tile_kernel<<<1, 32>>>(reinterpret_cast<const half*>(a.data_ptr<at::Half>()), c.data_ptr<float>());
  return c;
}

torch::Tensor square_blas(torch::Tensor a) {
  auto c = torch::empty_like(a);
  const int n = a.size(0);
  const float one = 1, zero = 0, *data = a.data_ptr<float>();
  TORCH_CUDABLAS_CHECK(cublasSgemm(at::cuda::getCurrentCUDABlasHandle(), CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &one, data,
                                   n, data, n, &zero, c.data_ptr<float>(), n));
  return c;
}

std::vector<int64_t> streams() {
  const auto address = [] { return reinterpret_cast<int64_t>(static_cast<cudaStream_t>(at::cuda::getCurrentCUDAStream())); };
  std::vector<int64_t> seen{address()};
  {
    at::cuda::CUDAStreamGuard guard(at::cuda::getStreamFromPool());
    seen.push_back(address());
  }
  seen.push_back(address());
  return seen;
}

int multiprocessors() { return at::cuda::getCurrentDeviceProperties()->multiProcessorCount; }
void check(int error) { C10_CUDA_CHECK(static_cast<cudaError_t>(error)); }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("silu", silu).def("row_sum", row_sum).def("square_tile", square_tile).def("square_blas", square_blas);
  m.def("streams", streams).def("multiprocessors", multiprocessors).def("check", check);
}
