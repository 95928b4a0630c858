"""Observes the arenas of a job through /proc."""

import contextlib
import ctypes
import mmap
import os
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import hetu_runtime

MIB = 1 << 20


def create_copy_on_write_buffer(byte_count, value):
    memory = hetu_runtime._native.Memory.allocate_copy_on_write(byte_count)
    buffer = np.asarray(memory).view(np.int32)
    buffer[:] = value
    return buffer


@dataclass
class MemfdMapping:
    start: int
    end: int
    inode: int
    is_shared: bool
    resident_bytes: int = 0


def list_memfd_mappings():
    mappings, is_memfd = [], False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        fields = line.split()
        if not fields[0].endswith(":"):
            if is_memfd := "memfd:hetu" in line:
                start, end = (int(address, 16) for address in fields[0].split("-"))
                mappings.append(MemfdMapping(start, end, int(fields[4]), fields[1].endswith("s")))
        elif is_memfd and fields[0] == "Rss:":
            mappings[-1].resident_bytes = int(fields[1]) << 10
    return mappings


def find_shared_mapping(address):
    """Returns the shared mapping of an arena that contains `address`, or None."""
    mappings = (mapping for mapping in list_memfd_mappings() if mapping.is_shared)
    return next((mapping for mapping in mappings if mapping.start <= address < mapping.end), None)


def get_arena_inode():
    array = hetu_runtime.empty(1)
    return find_shared_mapping(array.ctypes.data).inode


def get_committed_bytes():
    """Returns the size of the allocated pages of this process's arena."""
    inode = get_arena_inode()
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:hetu" in os.readlink(path) and path.stat().st_ino == inode:
                return path.stat().st_blocks * 512
    raise AssertionError(f"no descriptor has the arena's inode {inode}")


def get_anonymous_bytes(pid="self", field="Pss_Anon:"):
    """Returns the proportional set size of the process's anonymous memory, or another `field`."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def measure_peer_access(arena_inodes, action):
    """Returns how many bytes of its peers' arenas this rank accesses in place during `action`."""
    peer_inodes = set(arena_inodes) - {get_arena_inode()}

    def list_peer_mappings():
        return [mapping for mapping in list_memfd_mappings() if mapping.inode in peer_inodes]

    for mapping in list_peer_mappings():
        # On a shared mapping this removes the page table entries, and keeps the contents.
        start, length = map(ctypes.c_size_t, (mapping.start, mapping.end - mapping.start))
        assert ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED) == 0
    action()
    return sum(mapping.resident_bytes for mapping in list_peer_mappings())


@contextlib.contextmanager
def fork_paused_child(body):
    """Forks a child that runs `body` at the end of the block, and must succeed. Yields its pid."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.close(writer)
            os.read(reader, 1)
            body()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    try:
        yield pid
    finally:
        os.write(writer, b"r")
        os.close(reader)
        os.close(writer)
        status = os.waitpid(pid, 0)[1]
    assert status == 0
