"""Streaming parsers of gzip and multipart uploads. A truncated one is an error, never a shorter file."""

import zlib
from collections.abc import AsyncIterator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from interpreter.common.limits import KIB
from interpreter.errors import Invalid

_CHUNK_BYTES = 256 * KIB
_GZIP_WBITS = 16 + zlib.MAX_WBITS


def _malformed(why: object) -> Invalid:
    return Invalid("invalid_request", f"The upload is malformed: {why}.")


async def gunzip(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Decompress a gzip stream, in chunks of a bounded size."""
    inflater = zlib.decompressobj(_GZIP_WBITS)
    try:
        async for chunk in chunks:
            while data := inflater.decompress(chunk, _CHUNK_BYTES):
                chunk = inflater.unconsumed_tail
                yield data
            if inflater.unused_data:
                raise _malformed("there is more after its gzip stream")
    except zlib.error as error:
        raise _malformed(error) from None
    if not inflater.eof:
        raise _malformed("its gzip stream is cut short")


async def multipart_files(
    content_type: str, chunks: AsyncIterator[bytes]
) -> AsyncIterator[tuple[str, AsyncIterator[bytes]]]:
    """Yield each file's name and content. Read one to its end before asking for the next."""
    pieces = _parse_multipart(content_type, chunks)

    async def content() -> AsyncIterator[bytes]:
        async for piece in pieces:
            if not isinstance(piece, bytes):
                return
            yield piece

    async for name in pieces:
        assert isinstance(name, str)
        yield name, content()


async def _parse_multipart(
    content_type: str, chunks: AsyncIterator[bytes]
) -> AsyncIterator[str | bytes | None]:
    """Yield, for each file, its name, then its chunks of bytes, then None."""
    found: list[str | bytes | None] = []
    header, has_ended = bytearray(), False

    def begin_content() -> None:
        lines = (line.partition(b":") for line in bytes(header).split(b"\n"))
        disposition = next((value for name, _, value in lines if name.lower() == b"content-disposition"), b"")
        name = parse_options_header(disposition)[1].get(b"filename", b"")
        found.append(name.decode(errors="replace").replace("%22", '"'))
        header.clear()

    def end() -> None:
        nonlocal has_ended
        has_ended = True

    def add_to_value(data: bytes, start: int, stop: int) -> None:
        header.extend(b":" * (b":" not in header.rpartition(b"\n")[2]) + data[start:stop])

    if not (boundary := parse_options_header(content_type)[1].get(b"boundary")):
        raise _malformed("its Content-Type names no boundary")
    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, stop: header.extend(data[start:stop]),
                "on_header_value": add_to_value,
                "on_header_end": lambda: header.extend(b"\n"),
                "on_headers_finished": begin_content,
                "on_part_data": lambda data, start, stop: found.append(bytes(data[start:stop])),
                "on_part_end": lambda: found.append(None),
                "on_end": end,
            },
        )
        async for chunk in chunks:
            parser.write(chunk)
            for piece in found:
                yield piece
            found.clear()
    except FormParserError as error:
        raise _malformed(error) from None
    if not has_ended:
        raise _malformed("it ends before its last boundary")
