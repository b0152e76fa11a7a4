"""Unpacking of gzip files, zip archives, directories and streams, within size limits."""

import gzip
import zipfile
import zlib
from io import BufferedIOBase
from pathlib import Path, PurePosixPath
from tempfile import mkdtemp
from typing import IO

from coterie.common.errors import InvalidInputError, TooLargeError
from coterie.common.limits import MAX_FILES, MAX_UNPACKED_BYTES, MIB

GZIP_SIGNATURE, ZIP_SIGNATURE = b"\x1f\x8b", b"PK\x03\x04"
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype"}
_DOCUMENT_SUFFIXES = (".md", ".pdf", ".html", ".png", ".jpg", ".crc")


def read_signature(path: Path) -> bytes:
    """Return the first four bytes of the file. Raise InvalidInputError if it is unreadable."""
    try:
        with path.open("rb") as file:
            return file.read(4)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.", "bad_file") from None


def list_data_files(path: Path, temp_directory: Path) -> list[Path]:
    """Return the data files in a directory or zip archive, by name, or else just `path`.

    Raise InvalidInputError if there is none, or TooLargeError above a limit.
    """
    if path.is_dir():
        files = _list_directory(path)
    elif is_archive(path):
        files = _extract_archive(path, Path(mkdtemp(dir=temp_directory)))
    else:
        return [path]
    if not files:
        raise InvalidInputError(f"{path.name} contains no data file.", "empty_file")
    return files


def is_archive(path: Path) -> bool:
    """Return whether `path` is a zip archive other than a workbook."""
    if read_signature(path) != ZIP_SIGNATURE:
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return _WORKBOOK_MEMBERS.isdisjoint(archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return False  # the workbook reader reports it


def decompress_gzip(path: Path, temp_directory: Path) -> Path:
    """Return the path of the decompressed copy of `path`."""
    output_path = Path(mkdtemp(dir=temp_directory)) / "unpacked"
    try:
        with gzip.open(path) as compressed:
            copy_stream(compressed, output_path, "The decompressed file")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidInputError(
            f"The gzip file is corrupt or truncated ({error}).", "bad_file"
        ) from None
    return output_path


def copy_stream(stream: IO[bytes] | BufferedIOBase, output_path: Path, subject: str) -> None:
    """Write `stream` to `output_path`. Raise TooLargeError, naming `subject`, above the limit."""
    with output_path.open("wb") as output:
        while block := stream.read(MIB):
            _check_limits(subject, 1, output.tell() + len(block))
            output.write(block)


def _list_directory(directory: Path) -> list[Path]:
    files, byte_count = [], 0
    for path in directory.rglob("*"):
        if path.is_file() and _is_data_file(path.relative_to(directory).as_posix()):
            files.append(path)
            byte_count += path.stat().st_size
            _check_limits(f"The directory {directory.name}", len(files), byte_count)
    return sorted(files)


def _extract_archive(path: Path, output_directory: Path) -> list[Path]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [
                member
                for member in sorted(archive.infolist(), key=lambda member: member.filename)
                if not member.is_dir() and _is_data_file(member.filename)
            ]
            # zipfile reads no more than a member's stated size, and extracts below the directory.
            byte_count = sum(member.file_size for member in members)
            _check_limits("The unzipped archive", len(members), byte_count)
            return [Path(archive.extract(member, output_directory)) for member in members]
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, NotImplementedError):
        raise InvalidInputError(
            "The zip archive is corrupt, encrypted or compressed with an unsupported method. "
            "Unzip it first.",
            "bad_file",
        ) from None


def _is_data_file(relative_path: str) -> bool:
    path = PurePosixPath(relative_path.lower())
    return not (
        any(part.startswith((".", "__macosx", "_success", "~$")) for part in path.parts)
        or path.stem in ("readme", "license", "licence")
        or path.suffix in _DOCUMENT_SUFFIXES
    )


def _check_limits(subject: str, file_count: int, byte_count: int) -> None:
    if file_count > MAX_FILES:
        raise TooLargeError(f"{subject} has over {MAX_FILES:,} files. Import it in parts.")
    if byte_count > MAX_UNPACKED_BYTES:
        raise TooLargeError(f"{subject} has over {MAX_UNPACKED_BYTES:,} bytes. Import it in parts.")
