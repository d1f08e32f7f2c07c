#include "scale.cpp"

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("times", &scale, "Multiplies by a number"); }
