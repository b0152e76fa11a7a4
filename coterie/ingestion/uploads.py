"""Files uploaded over HTTP, which are stored for a preview and then imported by a job."""

import re
import secrets
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import Field

from coterie.common.clock import get_current_time
from coterie.common.errors import InvalidInputError, NotFoundError
from coterie.common.types import ProgressCallback, scale_progress
from coterie.context import AppContext
from coterie.db import jobs
from coterie.ingestion.importing import FilePreview, ImportResult, import_opened_file, preview_table
from coterie.readers import OpenedFile, ReadOptions, open_files
from coterie.settings import Settings

UPLOAD_RETENTION = timedelta(hours=1)  # for an upload that has no active import job
MAX_FILENAME_BYTES = 200  # in UTF-8; file systems allow 255, and S3 allows 1,024 for a whole key
_FILENAME_PUNCTUATION = " .,_-()"
_SUMMED_COUNTS = ("accepted", "updated", "duplicates", "guests", "dropped", "rejected")


class UploadedFilePreview(FilePreview):
    """The preview of one file, with the titles and traits that a file of events also supplies."""

    name: str
    titles: dict[str, str] = Field(description="The titles of the items in `rows`, by item id.")
    emails: dict[str, str] = Field(description="The emails of the users in `rows`, by user id.")
    title_count: int = Field(description="The number of items that get a title from the file.")
    email_count: int = Field(description="The number of users who get an email from the file.")


class UploadPreview(UploadedFilePreview):
    other_files: list[UploadedFilePreview] = Field(
        description="The files after the first, if the upload is a zip archive."
    )


def sanitize_filename(name: str) -> str:
    """Return a client's file `name` in a form that is safe in a path, an S3 key and a page.

    Letters, combining marks and digits of any script are kept. Path separators, control and
    formatting characters and most punctuation become "_". A name over MAX_FILENAME_BYTES is
    truncated before its suffixes, because the readers use those.
    """
    name = "".join(
        character
        if character in _FILENAME_PUNCTUATION or unicodedata.category(character)[0] in "LMN"
        else "_"
        for character in unicodedata.normalize("NFC", name)
    ).strip(" .")
    suffix_match = re.search(r"(\.[A-Za-z0-9]{1,8}){1,2}$", name)
    suffix = suffix_match[0] if suffix_match else ""
    stem_bytes = name.removesuffix(suffix).encode()[: MAX_FILENAME_BYTES - len(suffix)]
    return stem_bytes.decode(errors="ignore") + suffix or "upload"


def store_upload(context: AppContext, directory: Path) -> str:
    """Move `directory`, which contains one file, to storage, and return the upload id."""
    upload_id = f"{int(get_current_time().timestamp())}-{secrets.token_hex(8)}"
    context.storage.put_directory(directory, f"uploads/{upload_id}")
    return upload_id


def require_upload(context: AppContext, upload_id: str) -> str:
    """Return the name of the upload's directory in storage, or raise NotFoundError."""
    name = f"uploads/{upload_id}"
    if name not in context.storage.list_directories("uploads"):
        raise NotFoundError(
            "the upload does not exist or has expired: upload the file again", "unknown_upload"
        )
    return name


@contextmanager
def open_upload(context: AppContext, upload_id: str) -> Iterator[Path]:
    """Yield a local path to the uploaded file, or raise NotFoundError."""
    name = require_upload(context, upload_id)
    with context.create_temp_directory() as temp_directory:
        yield next(context.storage.fetch_directory(name, temp_directory).iterdir())


def preview_upload(context: AppContext, upload_id: str, options: ReadOptions) -> UploadPreview:
    """Validate all of the upload's files without storing them, and return their previews."""
    with _open_uploaded_files(context, upload_id, options) as files:
        first_preview, *other_previews = (_preview_file(context, file) for file in files)
    return UploadPreview(**dict(first_preview), other_files=other_previews)


def import_upload(
    settings: Settings,
    lease_token: str,
    upload: str,
    options: ReadOptions,
    progress: ProgressCallback,
) -> dict[str, Any]:
    """Import each file of the upload whose id is `upload`, and return the job's result.

    It has the fields of the first file's ImportResult with the counts of all files, the `ids` of
    all imports, and the number of `skipped_files` in an archive, which have no valid row.

    The names `upload` and `options` are stored job parameters, so they must not change.
    """
    context = AppContext(settings)
    results: list[ImportResult] = []
    errors: list[InvalidInputError] = []
    progress(0)
    with _open_uploaded_files(context, upload, options) as files:
        for index, file in enumerate(files):
            file_progress = scale_progress(progress, index / len(files), (index + 1) / len(files))
            try:
                result = import_opened_file(context, file, options, file_progress, lease_token)
                results.append(result)
            except InvalidInputError as error:
                if error.code != "no_valid_rows":
                    raise
                errors.append(error)
    if not results:
        raise errors[0]
    return _merge_results(results) | {"skipped_files": len(errors)}


def expire_uploads(context: AppContext, *, include_recent: bool) -> None:
    """Delete the uploads older than UPLOAD_RETENTION that no active job references.

    `include_recent` ignores their age. It is set after an erasure.
    """
    names = context.storage.list_directories("uploads")
    with context.database.begin_read() as tx:
        referenced_ids = {job.parameters.get("upload") for job in jobs.list_active_jobs(tx)}
    for name in names:
        upload_id = name.removeprefix("uploads/")
        uploaded_at = int(upload_id.partition("-")[0])
        is_expired = uploaded_at < (get_current_time() - UPLOAD_RETENTION).timestamp()
        if upload_id not in referenced_ids and (is_expired or include_recent):
            context.storage.delete_directory(name)


@contextmanager
def _open_uploaded_files(
    context: AppContext, upload_id: str, options: ReadOptions
) -> Iterator[list[OpenedFile]]:
    with open_upload(context, upload_id) as path, context.create_temp_directory() as temp_directory:
        yield open_files([path], options, temp_directory)


def _preview_file(context: AppContext, file: OpenedFile) -> UploadedFilePreview:
    preview = preview_table(context, file.reader)
    titles = file.reader.extract_catalogue().select("item_id", "title").drop_nulls()
    emails = file.reader.extract_traits().filter(name="email").select("user_id", "value")

    def select_previewed(pairs: pl.DataFrame, key: str) -> dict[str, str]:
        ids = pl.Series([row.get(key) for row in preview.rows], dtype=pl.String)
        return dict(pairs.filter(pl.col(key).is_in(ids.implode())).iter_rows())

    return UploadedFilePreview(
        **dict(preview),
        name=file.name,
        titles=select_previewed(titles, "item_id"),
        emails=select_previewed(emails, "user_id"),
        title_count=len(titles),
        email_count=len(emails),
    )


def _merge_results(results: list[ImportResult]) -> dict[str, Any]:
    unconverted = sum((Counter(result.unconverted) for result in results), Counter[str]())
    return (
        results[0].model_dump()
        | {name: sum(getattr(result, name) for result in results) for name in _SUMMED_COUNTS}
        | {"ids": [result.id for result in results], "unconverted": dict(unconverted)}
    )
