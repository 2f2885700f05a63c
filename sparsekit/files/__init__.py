"""Reading, writing and streaming matrices in files."""

from sparsekit.files._container import MatrixInfo
from sparsekit.files._errors import FileFormatError
from sparsekit.files._load import list_matrices, load
from sparsekit.files._save import save
from sparsekit.files._streaming import StreamedMatrix, open
from sparsekit.files._writer import RowWriter, writer

__all__ = [
    "FileFormatError",
    "MatrixInfo",
    "RowWriter",
    "StreamedMatrix",
    "list_matrices",
    "load",
    "open",
    "save",
    "writer",
]
