"""Times a cold build against stock `load_inline` in the same run, and compares what the two make.

Exits with 1 if the fast build is under 15 times faster, or if outputs or kernel times differ.
"""

import argparse
import asyncio
import json
import os
import statistics
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import torch
from torch.utils import cpp_extension

from rlkernel.grading.build.builder import Builder
from rlkernel.grading.build.intercept import intercept, load_extension, load_runtime
from rlkernel.grading.config import GraderConfig
from rlkernel.grading.sandbox.commands import Commands
from rlkernel.grading.sandbox.jail import cuda_home

WANTED_SPEEDUP = 15
TIME_TOLERANCE = 0.05
COLD_BUILDS = 3
CALLS = 5  # in one sample
WORKERS = 2  # as ninja, which compiles a stock extension's two files at once

HOST = """
torch::Tensor rms_norm(torch::Tensor x, double eps) {
  TORCH_CHECK(x.dim() == 2 && x.is_contiguous(), "x must be a contiguous matrix, not ", x.sizes());
  auto out = torch::empty_like(x);
  LAUNCH
  return out;
}
"""
CUDA = """
#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

__global__ void rms_norm_kernel(const float* __restrict__ x, float* __restrict__ out, int width, float eps) {
  const size_t row = blockIdx.x * static_cast<size_t>(width);
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += 32) sum += x[row + i] * x[row + i];
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  const float scale = rsqrtf(sum / width + eps);
  for (int i = threadIdx.x; i < width; i += 32) out[row + i] = x[row + i] * scale;
}
""" + HOST.replace(
    "LAUNCH",
    """rms_norm_kernel<<<x.size(0), 32, 0, at::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), out.data_ptr<float>(), x.size(1), eps);
  C10_CUDA_KERNEL_LAUNCH_CHECK();""",
)
CPP = """
__attribute__((noinline)) void rms_norm_row(const float* x, float* out, int width, float eps) {
  float sum = 0;
  for (int i = 0; i < width; ++i) sum += x[i] * x[i];
  const float scale = 1 / std::sqrt(sum / width + eps);
  for (int i = 0; i < width; ++i) out[i] = x[i] * scale;
}
""" + HOST.replace(
    "LAUNCH",
    """const int64_t width = x.size(1);
  for (int64_t row = 0; row < x.size(0); ++row)
    rms_norm_row(x.data_ptr<float>() + row * width, out.data_ptr<float>() + row * width, width, eps);""",
)
SOURCES = {
    "cuda": {"cpp_sources": "torch::Tensor rms_norm(torch::Tensor x, double eps);", "cuda_sources": CUDA},
    "cpp": {"cpp_sources": CPP},
}
SHAPES = {"cuda": (32768, 1024), "cpp": (128, 1024)}


async def build_fast(spec, architecture, folder):
    """The module, the seconds of the work that is done once, and the median seconds of a cold build and load."""
    builder = Builder(GraderConfig(cache_dir=folder / "cache"), Commands(), WORKERS)
    start = time.monotonic()
    load_runtime(await builder.runtime(bool(architecture)))
    await builder.build(spec, architecture)  # lists the names that the headers declare
    setup_s, seconds = time.monotonic() - start, []
    for attempt in range(COLD_BUILDS):
        spec = spec.model_copy(update={"sources": {name: f"{text}\n" for name, text in spec.sources.items()}})
        start = time.monotonic()
        build = await builder.build(spec, architecture)
        if not (build.library and build.fast):
            sys.exit(f"the fast build did not happen: {build.errors}")
        (path := folder / f"fast{attempt}.so").write_bytes(build.library)
        module = load_extension(spec, path, build.fast)
        seconds.append(time.monotonic() - start)
    return module, setup_s, statistics.median(seconds)


def call_ms(modules, x):
    """The best time of a call for each module, taking turns, since other work on the machine only adds to it."""
    drain = torch.cuda.synchronize if x.is_cuda else lambda: None
    samples = [[] for _ in modules]
    for _ in range(200):
        for module, times in zip(modules, samples, strict=True):
            drain()
            start = time.perf_counter()
            for _ in range(CALLS):
                module.rms_norm(x, 1e-6)
            drain()
            times.append((time.perf_counter() - start) * 1000 / CALLS)
    return [min(times) for times in samples]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=SOURCES)
    backend = parser.parse_args().backend
    gpu = backend == "cuda"
    if gpu and not torch.cuda.is_available():
        sys.exit("cuda needs a GPU")
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for ninja
    cpp_extension.CUDA_HOME = str(cuda_home()) if gpu else None  # so that both use one toolkit
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability()) if gpu else None
    options = SOURCES[backend] | {"functions": ["rms_norm"], "extra_cflags": ["-O3"], "extra_cuda_cflags": ["-O3"]}
    stock_load_inline = cpp_extension.load_inline
    intercept(lambda spec: spec)
    with tempfile.TemporaryDirectory() as folder:
        spec = cpp_extension.load_inline("bench", **options)
        fast, setup_s, fast_s = asyncio.run(build_fast(spec, architecture, Path(folder)))
        start = time.monotonic()
        stock = stock_load_inline("bench", **options, build_directory=folder)
        stock_s = time.monotonic() - start

    x = torch.randn(SHAPES[backend], device="cuda" if gpu else "cpu")
    same_output = torch.equal(fast.rms_norm(x, 1e-6), stock.rms_norm(x, 1e-6))
    torch.testing.assert_close(fast.rms_norm(x, 1e-6), torch.nn.functional.rms_norm(x, x.shape[1:], eps=1e-6))
    fast_ms, stock_ms = call_ms([fast, stock], x)
    result = {
        "backend": backend,
        "device": torch.cuda.get_device_name() if gpu else "cpu",
        "torch": torch.__version__,
        "stock_build_s": round(stock_s, 2),
        "fast_build_s": round(fast_s, 2),
        "speedup": round(stock_s / fast_s, 1),
        "one_time_setup_s": round(setup_s, 2),
        "same_output": same_output,
        "stock_kernel_ms": round(stock_ms, 4),
        "fast_kernel_ms": round(fast_ms, 4),
    }
    print(json.dumps(result, indent=2))
    passed = same_output and stock_s >= WANTED_SPEEDUP * fast_s and abs(fast_ms / stock_ms - 1) <= TIME_TOLERANCE
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
