"""CUDA C++."""

import re

from rlkernel.grading.languages.base import Candidate, Language
from rlkernel.grading.messages import Launch

# Namespaces of the header-only libraries, whose kernels are compiled into an extension. One of CUTLASS's may also be
# a template argument of a thin wrapper.
_TEMPLATE_LIBRARIES = re.compile(r"^_ZN\d+(cutlass|cub|thrust|cute|at_cuda_detail)|N7cutlass4(gemm|conv)6kernel")
_NVRTC = re.compile(r"nvrtc|_compile_kernel|RawKernel|RawModule|cuda\.core", re.IGNORECASE)


class Cuda(Language):
    name = "cuda"
    title = "CUDA C++, built with `torch.utils.cpp_extension.load_inline`"
    gpu = True

    def owns_launch(self, launch: Launch, candidate: Candidate) -> bool:
        if launch.symbol.startswith("_ZN2at6native"):
            return False
        if not candidate.rules.libraries and _TEMPLATE_LIBRARIES.search(launch.symbol):
            return False
        if any(launch.symbol.encode(errors="replace") in library for library in candidate.libraries):
            return True
        source, by_nvrtc = candidate.source, _NVRTC.search(candidate.source)
        if "__global__" not in source or (candidate.libraries and not by_nvrtc):
            return False
        declared = rf"__global__[^;{{}}]{{0,200}}\b{re.escape(launch.function)}\s*\("
        qualified = launch.name.partition("<")[0]
        looked_up = rf"""["']{re.escape(qualified)}["'<]"""  # as one that a macro declares must be
        scopes = qualified.split("::")[:-1]  # a library's kernel may have a name as plain as ours
        is_declared = re.search(declared, source) and all(re.search(rf"\b{re.escape(one)}\b", source) for one in scopes)
        return bool(is_declared or (by_nvrtc and re.search(looked_up, source)))
