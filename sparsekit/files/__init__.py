"""Reading, writing and streaming matrices in files."""

from ._anndata import register_formats
from ._container import MatrixInfo
from ._errors import FileFormatError
from ._load import list_matrices, load
from ._save import save
from ._streaming.matrix import StreamedMatrix, concatenate, open
from ._writer import RowWriter, writer

register_formats()

__all__ = [
    "FileFormatError",
    "MatrixInfo",
    "RowWriter",
    "StreamedMatrix",
    "concatenate",
    "list_matrices",
    "load",
    "open",
    "save",
    "writer",
]
