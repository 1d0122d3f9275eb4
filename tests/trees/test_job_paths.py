"""Paths that a real job chose, on a real file system."""

import os
import socket
import struct
import subprocess
import sys
from contextlib import suppress

import pytest

from stallwatch.probes.host import Host
from stallwatch.probes.sandbox.job_root import MAX_BYTES, MAX_LINES, JobRoot, Unreadable
from stallwatch.probes.symbols.mappings import Mapping, open_mapped
from support.command import wait_for
from support.marks import needs_root
from support.stage import NOBODY

pytestmark = needs_root
GROUP, STRANGER = 4242, 4243
AS_USER = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", f"--groups={GROUP}"]


@pytest.fixture
def job(stage):
    process = stage.start(*AS_USER, "sleep", "600", cwd=stage.public)
    wait_for(lambda: Host().text(f"/proc/{process.pid}/comm") == "sleep", pause_s=0.001)
    return process


def problem(job, path):
    try:
        JobRoot(Host(), job.pid).whole(str(path))
    except Unreadable as why:
        return str(why)
    return None


def test_only_a_plain_file_is_read(stage, job):
    os.mkfifo(stage.public / "fifo")
    stage.enter_context(socket.socket(socket.AF_UNIX)).bind(str(stage.public / "socket"))
    os.mknod(stage.public / "zero", 0o20666, os.makedev(1, 5))
    for path in ("fifo", "socket", "zero", ".", "/proc/version", "/sys/kernel/uevent_seqnum"):
        assert problem(job, path) == "is not a plain file" and JobRoot(Host(), job.pid).text(path) == "", path


def test_links_are_followed_but_not_for_ever(stage, job):
    (stage.public / "a").mkdir()
    (stage.public / "file").write_text("x")
    links = {"a/up": "../file", "whole": stage.public / "a/up", "circle": "circle", "long": "a/../" * 800 + "file"}
    for name, target in links.items():
        (stage.public / name).symlink_to(target)
    assert problem(job, "whole") is problem(job, f"/../../..{stage.public}/a/up") is None
    assert problem(job, "circle") == problem(job, "long") == "is a loop of links"
    assert problem(job, "file/more") == problem(job, "nul\0") == "does not exist"


def test_no_link_of_proc_leads_out_of_the_root(stage):
    (image := stage.folder / "image/proc").mkdir(parents=True)
    (secret := stage.public / "secret").write_text("x")
    script = "import os, sys, time; os.chroot(sys.argv[1]); print(flush=True); time.sleep(600)"
    mount = ["unshare", "--mount", "sh", "-c", f'mount --bind /proc {image} && exec "$@"', "sh"]
    job = stage.start(*mount, sys.executable, "-Sc", script, image.parent, stdout=subprocess.PIPE)
    with job.stdout:
        assert job.stdout.readline()
    way_out = f"/proc/{os.getpid()}/root{secret}"
    assert os.path.exists(f"/proc/{job.pid}/root{way_out}") and problem(job, way_out) == "does not exist"


def test_a_huge_file_is_read_in_part(stage, job):
    with (stage.public / "sparse").open("wb") as file:
        file.truncate(1 << 40)
    (stage.public / "lines").write_text("first\n" + "\n" * (1 << 20) + "last")
    root = JobRoot(Host(), job.pid)
    assert "is over 4 MiB" in problem(job, "sparse") and len(root.text("sparse", tail=True)) == MAX_BYTES
    assert root.text("lines") == "first" + "\n" * (MAX_LINES - 1)
    assert root.text("lines", tail=True) == "\n" * (MAX_LINES - 1) + "last"


def acl(user=None, group=None, mask=4):
    """Of a file that is open to all others, with the rights of the job's user or of its group."""
    entries = [
        (1, 6, 0),
        (2, user, NOBODY),
        (4, 0, 0),
        (8, group, GROUP),
        (16, mask, 0),
        (32, 4 * (0 in (user, group)), 0),
    ]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries if entry[1] is not None)


def test_it_reads_just_what_the_kernel_lets_the_job_read(stage, job):
    paths = []
    for owner, group in ((NOBODY, STRANGER), (STRANGER, GROUP), (STRANGER, STRANGER)):
        for mode in (0o700, 0o070, 0o007, 0o707):
            (folder := stage.public / f"{owner}-{group}-{mode:o}").mkdir()
            paths += [folder / "file", folder.with_suffix(".file")]
            for path in (*paths[-2:], folder):
                path.touch()
            for path in (paths[-1], folder):
                os.chown(path, owner, group)
                path.chmod(mode)
    for number, rights in enumerate((acl(user=4), acl(group=4), acl(user=0), acl(group=0), acl(user=4, mask=2))):
        paths.append(stage.public / f"acl{number}")
        paths[-1].touch()
        with suppress(OSError):  # a file system may have no ACLs
            os.setxattr(paths[-1], "system.posix_acl_access", rights)
    script = 'for path; do if true <"$path"; then echo "$path"; fi; done'
    allowed = subprocess.run(
        [*AS_USER, "sh", "-c", script, "sh", *paths], capture_output=True, text=True
    ).stdout.split()
    assert [str(path) for path in paths if not problem(job, path)] == allowed and 8 < len(allowed) < len(paths) - 8


def test_it_tells_nothing_of_a_folder_that_the_job_may_not_enter(stage, job):
    (private := stage.public / "private").mkdir(0o700)
    (private / "there").write_text("NCCL_ALGO=secret")
    root = JobRoot(Host(), job.pid)
    assert problem(job, "private/there") == problem(job, "private/not") == "cannot be read: permission denied"
    assert not root.exists("private/there") and root.text("private/there") == ""


@pytest.mark.parametrize(("mode", "opened"), [(0o600, False), (0o644, True)])
def test_a_made_up_inode_number_opens_no_library_of_another_user(stage, job, mode, opened):
    (library := stage.public / "lib.so").touch(mode)
    fd = open_mapped(Host(), job.pid, Mapping(0, 4096, 0, "ff:ff", library.stat().st_ino, str(library)))
    assert (fd is not None and not os.close(fd)) == opened
