#include "each.h"

struct Scale {
  const float* x;
  float* out;
  float factor;
  BODY { out[i] = x[i] * factor; }
};

torch::Tensor scale(torch::Tensor x, double factor) {
  TORCH_CHECK(x.is_contiguous(), "x must be contiguous");
  auto out = torch::empty_like(x);
  each(x.numel(), Scale{floats(x), floats(out), float(factor)});
  return out;
}

torch::Tensor scale_in_place(torch::Tensor x, double factor) {
  each(x.numel(), Scale{floats(x), floats(x), float(factor)});
  return x;
}
