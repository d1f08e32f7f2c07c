"""What is particular to each language that kernels are written in. Importing this loads neither torch nor a compiler.

To add one: subclass `Language` in a file of its own, list it here and in `types.Backend`, and give it the two
prompt templates `example_NAME.jinja` and `notes_NAME.jinja`.
"""

from rlkernel.grading.languages.base import Language
from rlkernel.grading.languages.cpp import Cpp
from rlkernel.grading.languages.cuda import Cuda
from rlkernel.grading.languages.cute import Cute
from rlkernel.grading.languages.helion import Helion
from rlkernel.grading.languages.tilelang import TileLang
from rlkernel.grading.languages.triton import Triton
from rlkernel.types import Backend

_ALL = (Cuda(), Triton(), Helion(), TileLang(), Cute(), Cpp())
LANGUAGES: dict[Backend, Language] = {language.name: language for language in _ALL}


def languages_on(gpu: bool) -> list[Language]:
    """A kernel may use any language of its device, whichever one the prompt asked for."""
    return [language for language in LANGUAGES.values() if language.gpu == gpu]


def languages_in(kernel: str, *, gpu: bool) -> list[Language]:
    """Those that will compile something when this kernel is called."""
    return [language for language in languages_on(gpu) if language.compiles_in(kernel) and language.is_installed()]
