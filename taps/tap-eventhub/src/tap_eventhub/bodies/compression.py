"""Decompresses gzip and deflate, up to a size."""

import gzip
import io
import zlib

from tap_eventhub.bodies.formats import UndecodableError

GZIP_MAGIC = b"\x1f\x8b"


class Decompressor:
    """Decompresses the parts of one body, and refuses it once they pass `max_body_mb` together."""

    def __init__(self, megabytes: int) -> None:
        self._megabytes, self._left = megabytes, megabytes << 20

    def gunzip(self, data: bytes) -> bytes:
        try:
            file, parts = gzip.GzipFile(fileobj=io.BytesIO(data)), []
            while part := file.read(1 << 16):
                parts.append(self._counted(part))
            return b"".join(parts)
        except (OSError, EOFError, zlib.error):
            raise UndecodableError("its gzip is cut short or damaged.") from None

    def inflate(self, data: bytes) -> bytes:
        return self._counted(zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, self._left + 1))

    def _counted(self, content: bytes) -> bytes:
        self._left -= len(content)
        if self._left < 0:
            raise UndecodableError(f"it unpacks to more than {self._megabytes} MB. Raise max_body_mb.")
        return content
