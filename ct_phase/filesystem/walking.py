"""Finds the files under the input paths. A path may point into an archive, as a record's `source` can."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ct_phase.errors import UnreadableError, convert_error_to_finding
from ct_phase.filesystem import archives
from ct_phase.filesystem.files import File
from ct_phase.findings import ErrorCode, Finding
from ct_phase.utils.hashing import compute_digest

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]


class UnreadablePath(NamedTuple):
    """A path that cannot be read as a scan, and the cause."""

    file: File
    cause: Finding


def convert_paths_to_strings(paths: Paths) -> list[str]:
    """Return one path or a sequence of paths as a list of strings."""
    return [str(os.fspath(path)) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def walk_files(
    paths: Iterable[str], should_defer_archive: Callable[[str], bool] = lambda path: False
) -> Iterator[File | UnreadablePath]:
    """Yield every regular file under `paths`, including archive members, in a deterministic order.

    No directory is visited twice. An archive for which `should_defer_archive` returns True is yielded as one file,
    without being opened. A path that cannot be listed or opened is yielded as an `UnreadablePath`.
    """
    visited_directories: set[tuple[int, int]] = set()
    for root in paths:
        pending = [root]
        while pending:
            path = pending.pop()
            try:
                if os.path.isdir(path):
                    stat_result = os.stat(path)
                    if (stat_result.st_dev, stat_result.st_ino) not in visited_directories:
                        visited_directories.add((stat_result.st_dev, stat_result.st_ino))
                        files, deferred_paths = _list_directory(path)
                        yield from map(File, files)
                        pending += reversed(deferred_paths)
                elif should_defer_archive(path):
                    yield File(path)
                else:
                    yield from _resolve_files(path)
            except Exception as error:
                yield UnreadablePath(File(path), convert_error_to_finding(error))


def is_existing_path(path: PathLike) -> bool:
    """Return whether `path` exists, or one of its parents is a file and so may be an archive."""
    return os.path.exists(path) or _find_enclosing_file(os.fspath(path)) is not None


def is_possible_mount_point(path: PathLike) -> bool:
    """Return whether `path`, or its nearest existing parent, is a directory with only hidden files or none."""
    nearest_existing = next(
        (candidate for candidate in (Path(path), *Path(path).parents) if os.path.exists(candidate)), None
    )
    try:
        with os.scandir(nearest_existing) as entries:
            return all(entry.name.startswith(".") or entry.name == "lost+found" for entry in entries)
    except OSError:
        return False


def is_container_path(path: str) -> bool:
    """Return whether `walk_files` descends into `path`: a directory, an archive, or a directory in an archive."""
    return os.path.isdir(path) or any(isinstance(file, File) and str(file) != path for file in walk_files([path]))


def hash_file_versions(paths: Iterable[PathLike], excluded_directory: Path | None = None) -> str:
    """Return a cache key that changes when a file under `paths` is added, removed or modified.

    Files under `excluded_directory` are ignored.
    """
    excluded_path = excluded_directory.absolute() if excluded_directory else None
    digest = ""
    for file in walk_files(os.fspath(path) for path in paths):
        if not isinstance(file, File):
            continue
        if excluded_path is None or not Path(file.path).absolute().is_relative_to(excluded_path):
            digest = compute_digest(digest, file.name, file.version)
    return digest


def _list_directory(directory: str) -> tuple[list[str], list[str]]:
    """Return the regular files in `directory`, and the subdirectories, archives and broken links still to visit.

    Pipes and devices are ignored.
    """
    files: list[str] = []
    deferred_paths: list[str] = []
    with os.scandir(directory) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if _is_macos_metadata(entry.name):
                continue
            if os.path.isfile(entry) if entry.is_symlink() else entry.is_file():
                (deferred_paths if archives.has_archive_suffix(entry.name) else files).append(entry.path)
            elif os.path.isdir(entry) or not os.path.exists(entry):
                deferred_paths.append(entry.path)
    return files, deferred_paths


def _resolve_files(path: str) -> list[File | UnreadablePath]:
    """Return the files for a `path` that is not a directory: the file itself, or all or some members of an archive."""
    if os.path.isfile(path):
        return _list_archive_members(path) if archives.is_archive(path) else [File(path)]
    if (archive := _find_enclosing_file(path)) and archives.is_archive(archive):
        if members := _list_archive_members(archive, subpath=path):
            return members
        raise FileNotFoundError(errno.ENOENT, "no such file or folder in the archive")
    if os.path.islink(path) and not os.path.exists(path):
        raise UnreadableError("it is a broken link", ErrorCode.UNREACHABLE)
    os.stat(path)  # raises the OSError that explains why the path is inaccessible
    raise UnreadableError("it is neither a file nor a folder", ErrorCode.UNSUPPORTED)


def _list_archive_members(path: str, subpath: str | None = None) -> list[File | UnreadablePath]:
    """Return the members of the archive at `path`, restricted to those under `subpath` if it is given."""

    def is_selected(name: str) -> bool:
        is_under_subpath = subpath is None or PurePosixPath(f"{path}/{name}").is_relative_to(subpath)
        return is_under_subpath and not any(map(_is_macos_metadata, name.split("/")))

    archive = archives.open_archive(path)
    member_errors = {name: Finding(ErrorCode.UNSUPPORTED, text) for name, text in archive.member_errors.items()}
    return [
        *(File(path, name) for name in archive.member_sizes if is_selected(name)),
        *(UnreadablePath(File(path, name), cause) for name, cause in member_errors.items() if is_selected(name)),
    ]


def _find_enclosing_file(path: str) -> str | None:
    return next((str(parent) for parent in Path(path).parents if os.path.isfile(parent)), None)


def _is_macos_metadata(name: str) -> bool:
    return name == "__MACOSX" or name.startswith("._")
