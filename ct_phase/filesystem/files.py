"""Files on disk, inside archives and in memory, behind one interface."""

import io
import os
from typing import IO, NamedTuple

from ct_phase.filesystem import archives

# Large enough for a header, so that seeking backward within one needs no I/O, even inside an archive.
BUFFER_BYTES = 2**14


class File(NamedTuple):
    """A file on disk, a member of an archive, or an in-memory buffer."""

    path: str
    member: str | None = None  # the name inside the archive at `path`
    content: bytes | None = None  # set only for an in-memory file

    @classmethod
    def from_location(cls, location: list) -> "File":
        """Create a file from the value of its `location` property."""
        return cls(*location)

    @property
    def location(self) -> tuple:
        """The JSON-serializable pair `(path, member)`, which `from_location` accepts."""
        return self.path, self.member

    def __str__(self) -> str:
        return self.path if self.member is None else f"{self.path}/{self.member}"

    @property
    def name(self) -> str:
        return os.path.basename(str(self))

    @property
    def directory(self) -> str:
        return os.path.dirname(str(self)) or "."

    @property
    def size(self) -> int:
        """The size in bytes; for an archive member, the size after extraction."""
        if self.content is not None:
            return len(self.content)
        if self.member is not None:
            return archives.open_archive(self.path).member_sizes[self.member]
        return os.path.getsize(self.path)

    @property
    def version(self) -> tuple[int, int] | None:
        """The size and mtime in ns of the file or its archive, which change on a write. None if `os.stat` fails."""
        try:
            stat_result = os.stat(self.path)
        except OSError:
            return None
        return stat_result.st_size, stat_result.st_mtime_ns

    def get_sibling(self, name: str) -> "File":
        """Return the file called `name` in the same directory, on disk or inside the archive."""
        if self.member is None:
            return File(self.path.removesuffix(self.name) + name)
        return File(self.path, self.member.removesuffix(self.name) + name)

    def exists(self) -> bool:
        if self.member is None:
            return os.path.isfile(self.path)
        return self.member in archives.open_archive(self.path).member_sizes

    def open(self) -> IO[bytes]:
        """Open the file for buffered binary reading."""
        if self.content is not None:
            return io.BytesIO(self.content)
        if self.member is not None:
            return io.BufferedReader(archives.open_archive(self.path).open_member(self.member), BUFFER_BYTES)  # type: ignore[type-var]
        return open(self.path, "rb", BUFFER_BYTES)
