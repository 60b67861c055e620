"""The tools that read, write, edit, list and search files."""

import codecs

from interpreter.api.tools import catalog, edits, image_headers, images, lines, rewriting, search_text
from interpreter.api.tools.context import CallContext, download_notice, printable, with_notices
from interpreter.errors import Invalid
from interpreter.models import FileEntry, ToolResult
from interpreter.models.searches import FileSearch
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.results.clipping import clip

_MAX_LISTED_ENTRIES = 200


class FileTools(CallContext):
    """The part of `ToolCall` that runs the tools for files."""

    async def _read_file(self, arguments: catalog.ReadFile) -> ToolResult:
        if arguments.start_line or arguments.line_count:
            if arguments.offset:
                raise Invalid("invalid_request", "Give either offset, or start_line and line_count.")
            if result := await self._read_lines(arguments):
                return result
        entry, data = await self._read(arguments.path, arguments.offset)
        link = self.links.to_file(self.session, arguments.path, entry.size)
        if not arguments.offset and image_headers.mime_type_of(data):
            gallery = images.Gallery(self.session.files)
            await gallery.add(data, arguments.path, entry.size)
            message = "[Image]" if gallery.shown else "[The image cannot be shown]"
            message = with_notices(message, *gallery.notices, download_notice(link))
            return ToolResult(text=message, images=gallery.shown, links=[link])
        if b"\0" in (data := data[: self.max_chars]):
            return self._binary_file(arguments.path, entry)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        content = decoder.decode(data, final=arguments.offset + len(data) >= entry.size).removeprefix(
            "\ufeff"
        )
        end = arguments.offset + len(data) - len(decoder.getstate()[0])
        if end < entry.size:
            content += f"\n[The file has {entry.size:,} bytes. To go on, use offset {end}]"
        return ToolResult(text=content or f"[Nothing to read: the file has {entry.size:,} bytes]")

    async def _read_lines(self, arguments: catalog.ReadFile) -> ToolResult | None:
        """Read some lines of a file. Return None for a picture, which is shown whole."""
        async with self.session.files.read(self.principal, arguments.path) as (entry, chunks):
            window = lines.LineWindow(arguments.start_line or 1, arguments.line_count, self.max_chars)
            async for chunk in chunks:
                if not window.bytes_seen and image_headers.mime_type_of(chunk[:32]):
                    return None
                if window.feed(chunk):
                    break
        if window.is_binary:
            return self._binary_file(arguments.path, entry)
        return ToolResult(text=with_notices(*window.text_and_notice(entry.size)))

    def _binary_file(self, path: str, entry: FileEntry) -> ToolResult:
        link = self.links.to_file(self.session, path, entry.size)
        message = f"[A binary or UTF-16 file of {entry.size:,} bytes. Open it with run_code]"
        return ToolResult(text=with_notices(message, download_notice(link)), links=[link])

    async def _read(self, path: str, offset: int) -> tuple[FileEntry, bytes]:
        """Read a file from `offset`: at least `max_chars` bytes if it has them, or all of an image."""
        data, to_skip = bytearray(), offset
        async with self.session.files.read(self.principal, path) as (entry, chunks):
            async for chunk in chunks:
                data += chunk[to_skip:]
                to_skip = max(0, to_skip - len(chunk))
                if len(data) >= (
                    images.MAX_BYTES if image_headers.mime_type_of(bytes(data[:32])) else self.max_chars
                ):
                    break
        return entry, bytes(data)

    async def _write_file(self, arguments: catalog.WriteFile) -> ToolResult:
        async with rewriting.turn(self.session):
            entry = await self.session.files.write_bytes(
                self.principal, arguments.path, arguments.content.encode()
            )
        return self._written(f"Wrote {entry.size:,} bytes.", arguments.path, entry)

    async def _edit_file(self, arguments: catalog.EditFile) -> ToolResult:
        key = IdempotencyKey.of(self.idempotency_key, arguments)

        def change(data: bytes) -> tuple[bytes, str]:
            # An earlier attempt may have reached a server that has died since, with its memory of the key.
            if key and key.age_s and edits.is_made(data, arguments.old, arguments.new):
                return data, "The file has this edit already."
            edited, line = edits.replace_once(data, arguments.old, arguments.new)
            return edited, f"Replaced the text at line {line}."

        entry, message = await rewriting.rewrite(self.session, self.principal, arguments.path, change, key)
        return self._written(message, arguments.path, entry)

    def _written(self, message: str, path: str, entry: FileEntry) -> ToolResult:
        link = self.links.to_file(self.session, path, entry.size)
        return ToolResult(text=with_notices(message, download_notice(link)), links=[link])

    async def _list_files(self, arguments: catalog.ListFiles) -> ToolResult:
        def line(entry: FileEntry) -> str:
            rest = {"directory": "/", "symlink": f" -> {printable(entry.link_target or '?')}"}
            return printable(entry.name) + rest.get(entry.type, f" ({entry.size:,} bytes)")

        page = await self.session.files.list(arguments.path, arguments.after, _MAX_LISTED_ENTRIES)
        listing = clip("\n".join(map(line, page.items)), self.max_chars) or "[The folder is empty]"
        more = f'There is more. To go on, use after "{page.next[:1024]}"' if page.next else ""
        return ToolResult(text=with_notices(listing, more))

    async def _search_files(self, arguments: catalog.SearchFiles) -> ToolResult:
        globs = [arguments.glob] if arguments.glob else []
        search = FileSearch(pattern=arguments.pattern, path=arguments.path, globs=globs)
        found = await self.session.files.search(self.principal, search)
        return ToolResult(text=search_text.describe(found, search, self.max_chars))
