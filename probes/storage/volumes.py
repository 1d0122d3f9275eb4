"""Reads `/proc/1/mounts` and calls `statvfs` on local file systems, and gives `Volumes` samples."""

import os
import re
from contextlib import suppress

from stallwatch.probes.files.procfs.mountinfo import unescape
from stallwatch.probes.probe import Probe, Unavailable
from stallwatch.samples import Volume, Volumes

# A network file system could hang statvfs, so only these are asked.
LOCAL_TYPES = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "bcachefs", "zfs")
SYSTEM_MOUNTS = re.compile(r"/(boot(/.*)?|efi|usr(/.*)?|etc(/.*)?|var|var/log(/.*)?|snap/.*)?")


class VolumesProbe(Probe):
    """Reports how full each writable local data volume is, and whether it is mounted with strict atime."""

    name = "volumes"
    yields = Volumes
    loader = "procfs"
    ticks = 30

    def read(self, span_s: float | None) -> Volumes:
        # In the service's mount namespace everything is read-only, so PID 1's list comes first.
        files = ("/proc/1/mounts", "/proc/self/mounts", "/proc/mounts")
        source, text = next(((file, text) for file in files if (text := self.host.text(file))), ("", ""))
        if not text:
            raise Unavailable("no list of mounts", "mount or copy /proc/mounts")
        first_mounts: dict[str, tuple[str, list[str]]] = {}
        for fields in map(str.split, text.splitlines()):
            if len(fields) > 3 and fields[2] in LOCAL_TYPES:
                mount = unescape(fields[1])
                first_mounts.setdefault(fields[0], (mount, fields[3].split(",")))
        volumes = [
            self._volume(device, mount, options)
            for device, (mount, options) in first_mounts.items()
            if "rw" in options and not SYSTEM_MOUNTS.fullmatch(mount)
        ]
        return Volumes(source=source, volumes=tuple(volumes))

    def _volume(self, device: str, mount: str, options: list[str]) -> Volume:
        used = free = None
        with suppress(OSError):
            if self.host.live and os.path.ismount(mount):
                space = os.statvfs(mount)
                used, free = (space.f_blocks - space.f_bfree) * space.f_frsize, space.f_bavail * space.f_frsize
        strict = {"noatime", "relatime", "lazytime"}.isdisjoint(options)
        return Volume(mount=mount, device=device, strict_atime=strict, used_bytes=used, free_bytes=free)
