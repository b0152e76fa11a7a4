"""Encoding detection, and decoding of a file into blocks of text."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import chardet

from coterie.common.errors import InvalidInputError, TooLargeError
from coterie.common.limits import MAX_LINE_LENGTH, MIB

_BLOCK_LENGTH = 4 * MIB
_ACCEPTED_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "windows-1252", "windows-1251")
# A table has too little text to tell these apart, so they only show that the others are wrong.
_REPORTED_ENCODINGS = (
    "cp1250",
    "cp1253",
    "cp1254",
    "cp1255",
    "cp1256",
    "gb18030",
    "cp932",
    "cp949",
)
_MIN_CONFIDENCE_RATIO = 0.6  # of an accepted encoding to the most likely one


def detect_encoding(path: Path) -> str:
    """Return the encoding of the file's first non-ASCII mebibyte, or raise InvalidInputError."""
    with path.open("rb") as file:
        blocks = iter(partial(file.read, MIB), b"")
        sample = next((block for block in blocks if not block.isascii()), b"")
    if b"\0" not in sample:  # ids and dates would dilute the evidence of the other cells
        *cells, last_cell = re.split(rb'[,;\t\r\n"]', sample + b"\n" * (len(sample) < MIB))
        sample = b"\n".join(
            [*(cell for cell in dict.fromkeys(cells) if not cell.isascii()), last_cell]
        )
    results = chardet.detect_all(
        sample,
        ignore_threshold=True,
        max_bytes=MIB,
        include_encodings=_ACCEPTED_ENCODINGS + _REPORTED_ENCODINGS,
        no_match_encoding=None,
    )
    confidences = {(each["encoding"] or "").lower(): each["confidence"] for each in results}
    best = next(iter(confidences))
    for encoding in _ACCEPTED_ENCODINGS if best else ():
        if encoding in confidences and (
            confidences[encoding] >= _MIN_CONFIDENCE_RATIO * confidences[best]
            or sample.decode(encoding, "replace") == sample.decode(best, "replace")
        ):
            return encoding
    if not best:
        raise InvalidInputError(
            "The file is not text, Excel or Parquet, or its encoding cannot be detected. "
            "Name it with --encoding.",
            "bad_encoding",
        )
    raise InvalidInputError(
        f"The file is not UTF-8, and its encoding is uncertain: it may be {best}. "
        f"Save it as UTF-8; or name its encoding, as in --encoding {best}.",
        "bad_encoding",
    )


def iter_text_blocks(path: Path, encoding: str, whole_lines: bool = True) -> Iterator[str]:
    """Yield the decoded file in blocks, with every line ending translated to a line feed.

    With `whole_lines`, each block ends with a line feed, and TooLargeError is raised if that takes
    `MAX_LINE_LENGTH` more characters. Raise InvalidInputError if the file is not in `encoding`.
    """
    line_count = 0
    with path.open(encoding=encoding) as file:
        try:
            block = file.read(_BLOCK_LENGTH).removeprefix("\ufeff")
            while block:
                if whole_lines and not block.endswith("\n"):
                    remainder = file.readline(MAX_LINE_LENGTH)
                    if len(remainder) == MAX_LINE_LENGTH:
                        line_number = line_count + block.count("\n") + 1
                        raise TooLargeError(
                            f"Line {line_number} has over {MAX_LINE_LENGTH:,} characters."
                        )
                    block += remainder.removesuffix("\n") + "\n"
                yield block
                line_count += block.count("\n")
                block = file.read(_BLOCK_LENGTH)
        except UnicodeError:
            raise InvalidInputError(
                f"The file is not valid {encoding} at or after line {line_count + 1}. "
                "Save it as UTF-8, or name its encoding with --encoding.",
                "bad_encoding",
            ) from None
