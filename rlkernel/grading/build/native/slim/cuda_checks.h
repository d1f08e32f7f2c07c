// Stands in for ATen/cuda/Exceptions.h.
#pragma once

#include "cuda_exception.h"

// PyTorch includes cuBLAS here, and through it the half types.
#ifdef RLKERNEL_WITH_HALF
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#ifdef RLKERNEL_WITH_CUBLAS
#include <cublas_v2.h>

#define TORCH_CUDABLAS_CHECK(EXPR)                                                                           \
  do {                                                                                                       \
    const cublasStatus_t __err = EXPR;                                                                       \
    TORCH_CHECK(__err == CUBLAS_STATUS_SUCCESS, "CUDA error: ", cublasGetStatusName(__err), " when calling `" #EXPR "`"); \
  } while (0)
#endif

#define AT_CUDA_CHECK(EXPR) C10_CUDA_CHECK(EXPR)
