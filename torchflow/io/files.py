"""Opening files, plain or compressed."""

import bz2
import gzip
import io
import lzma
import mmap
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from torchflow.errors import InputError
from torchflow.io.limits import check_content_size

PathLike = str | os.PathLike[str]

BLOCK_BYTES = 2**24
_CODECS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def get_format_suffix(path: PathLike) -> str:
    """Return the lowercase suffix of `path`, ignoring a compression suffix."""
    name = Path(Path(path).name.lower())
    return (name.with_suffix("") if name.suffix in _CODECS else name).suffix


def read_bytes(path: PathLike) -> bytes | mmap.mmap:
    """Return the decompressed content. A large uncompressed file is memory-mapped."""
    codec = _CODECS.get(Path(path).suffix.lower(), open)
    with codec(path, "rb") as stream:
        size = os.path.getsize(path)  # 0 for a pipe
        check_content_size(size)
        if codec is open and size > BLOCK_BYTES:
            return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        content = io.BytesIO()
        try:
            while content.write(stream.read(BLOCK_BYTES)):
                check_content_size(content.tell(), None if codec is open else size)
            return content.getvalue()
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"the file is corrupt or truncated ({error})") from None


@contextmanager
def open_atomic(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a stream whose content replaces `path` only if the block raises no exception."""
    codec, target = _CODECS.get(Path(path).suffix.lower(), open), Path(path)
    if target.exists() and not target.is_file():  # a pipe or a device is written, never replaced
        with codec(target, "wb") as stream:
            yield stream
        return
    target = target.resolve()
    if not target.parent.is_dir():
        raise InputError(f"the directory {target.parent} does not exist; create it first")
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with codec(temporary_path, "xb") as stream:
            yield stream
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def prefix_errors_with_path(path: PathLike) -> Iterator[None]:
    """Prefix any `InputError` with `path`, and convert `MemoryError` to `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{os.fspath(path)}: {error}") from None
    except MemoryError:
        raise InputError(f"{os.fspath(path)}: out of memory while reading the file") from None
