// The library behind the slim headers, built once for each toolchain. It is one translation unit that includes
// as little of PyTorch as it can, because the first verdict on a cold cache waits for it.

#include "binding.h"
#include "operators.h"
#include "tensors.h"
#ifdef RLKERNEL_CUDA
#include "streams.h"
#endif
