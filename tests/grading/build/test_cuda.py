from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.nvcc

HOPPER = r"""
#include <cudaTypedefs.h>
__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }
__global__ void hoard(float* x, int n) {
  float kept[200];
#pragma unroll
  for (int i = 0; i < 200; ++i) kept[i] = x[i];
  for (int step = 0; step < n; ++step)
#pragma unroll
    for (int i = 0; i < 200; ++i) kept[i] = kept[i] * kept[(i + 7) % 200] + x[step];
#pragma unroll
  for (int i = 0; i < 200; ++i) x[i] = kept[i];
}
void* encoder() { return reinterpret_cast<void*>(&cuTensorMapEncodeTiled); }
"""


@pytest.fixture(scope="module")
async def api(specify, compiled):
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else "sm_90"
    source = (Path(__file__).parent / "device_api.cu").read_text()
    return await compiled(specify("", source, extra_ldflags=["-lcublas"]), architecture)


def test_checks_and_guards_need_no_gpu(api):
    with pytest.raises(RuntimeError, match="CUDA error: "):
        api.check(1)
    with pytest.raises(RuntimeError, match="x must be on a GPU, not on cpu"):
        api.silu(torch.ones(1))
    with pytest.raises(RuntimeError, match=r"CUDAGuardImpl|DeviceType::CUDA"):
        api.row_sum(torch.ones(1, 1))


async def test_hopper_instructions_the_driver_and_spills(specify, builder):
    flags = {
        "extra_cuda_cflags": ["-gencode", "arch=compute_90a,code=sm_90a", "-maxrregcount=32"],
        "extra_ldflags": ["-lcuda"],
    }
    build = await builder.build(specify("", HOPPER, **flags), "sm_90")
    assert build.fast
    assert b"libcuda.so.1" in build.library
    (note,) = build.notes
    assert note.startswith("hoard spills registers")


async def test_the_assemblers_errors_are_final(specify, builder):
    build = await builder.build(specify("", HOPPER, extra_cuda_cflags=["-arch=sm_70"]), "sm_90")
    assert (build.library, build.fast) == (None, True)
    assert "wgmma.fence" in build.errors
    assert "/" not in build.errors
    assert "sm_70" in build.notes[0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("void f() { at::cuda::getCurrentCUDAStream(); }", 'no member "getCurrentCUDAStream"'),
        ("__global__ void k(float* x) { x[idx] = FLT_MAX; }", '"idx" is undefined'),
        ("__global__ void k(float*, int); void f(torch::Tensor x) { k<<<1, 1>>>(x.data_ptr<float>()); }", "too few"),
        ("__global__ void k(int n) { __shared__ float tile[n]; }", "variable length array"),
        ('void f(at::Tensor x) { AT_DISPATCH_FLOATING_TYPES(x.type(), "f", [] {}); }', "tensor.scalar_type()"),
    ],
)
async def test_the_kernels_own_errors_are_final(specify, builder, source, message):
    build = await builder.build(specify("", source), "sm_90")
    assert (build.library, build.fast) == (None, True)
    assert build.errors.startswith("cuda.cu:4: error: ")
    assert message in build.errors


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_kernels_run(api, dtype):
    x = torch.randn(16, 16, device="cuda")
    torch.testing.assert_close(api.silu(x.to(dtype)).float(), torch.nn.functional.silu(x), atol=0.05, rtol=0.02)
    torch.testing.assert_close(api.row_sum(x.t()), x.sum(0), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(api.square_blas(x), x @ x, atol=0.05, rtol=0.01)
    torch.testing.assert_close(api.square_tile(x.half()), x @ x, atol=0.05, rtol=0.01)


@pytest.mark.gpu
def test_streams_and_properties_are_pytorchs(api):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        before, inside, after = api.streams()
    assert before == after == stream.cuda_stream != inside
    assert api.multiprocessors() == torch.cuda.get_device_properties().multi_processor_count
