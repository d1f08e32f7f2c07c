"""Views of runs, in the forms that trainers take."""

from rlkernel.data.views.config import ExportConfig
from rlkernel.data.views.export import NothingToExport, export
from rlkernel.data.views.manifest import Manifest

__all__ = ["ExportConfig", "Manifest", "NothingToExport", "export"]
