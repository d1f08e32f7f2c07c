#include <torch/extension.h>

torch::Tensor library_product(torch::Tensor a, torch::Tensor b) {
  return torch::matmul(a, b);
}
