"""Builds simulated `/proc` and `/sys` trees, as a series of snapshots."""

import tarfile

from support.command import answer, shared

CPU = "sys/devices/system/cpu"
NODE = "sys/devices/system/node"
APART_S = 10


def write(root, files):
    """A value that starts with `-> ` makes a link."""
    for name, value in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if str(value).startswith("-> "):
            path.symlink_to(value[3:])
        elif isinstance(value, bytes):
            path.write_bytes(value)
        else:
            path.write_text(f"{value}\n")
    return root


def check(folder, *parts, snapshots=2, arguments=()):
    """Each part is a dict of files, or a function that gives one for snapshot 0, 1, ..."""
    roots = []
    for step in range(snapshots):
        files = {"proc/uptime": f"{5000 + APART_S * step}.00 1.00"}
        for part in parts:
            files |= part(step) if callable(part) else part
        roots += ["--root", write(folder / f"snapshot{step}", {k: v for k, v in files.items() if v is not None})]
    return answer("check", *roots, *arguments)


def load(busy, steal=0.0):
    """`busy` is each CPU's share."""

    def files(step):
        ticks = 100 * APART_S * step
        rows = [
            f"cpu{cpu} {9000 + round(ticks * share * (1 - steal))} 0 0 {9000 + round(ticks * (1 - share))} 0 0 0"
            f" {round(ticks * share * steal)} 0 0"
            for cpu, share in enumerate(busy)
        ]
        return {"proc/stat": "\n".join(["cpu  1 1 1 1 1 1 1 1 0 0", *rows, "btime 1790000000"])}

    return files


def process(pid, *, name="python", cpus="0-7", cpu=0, parent=1, gpus=(), running=1.0, waiting=0.0, cgroup="0::/"):
    def files(step):
        stat = f"{pid} ({name}) R {parent} {pid} {pid} 0 -1 4194304 " + "0 " * 10 + "1 0 777 " + "0 " * 16 + f"{cpu} 0"
        times = f"{10**9 + round(running * APART_S * step * 1e9)} {round(waiting * APART_S * step * 1e9)} 5"
        return {
            f"proc/{pid}/stat": stat,
            f"proc/{pid}/task/{pid}/stat": stat,
            f"proc/{pid}/task/{pid}/schedstat": times,
            f"proc/{pid}/status": f"Name:\t{name}\nTgid:\t{pid}\nPPid:\t{parent}\nCpus_allowed_list:\t{cpus}",
            f"proc/{pid}/cgroup": cgroup,
            **{f"proc/{pid}/fd/{10 + minor}": f"-> /dev/nvidia{minor}" for minor in gpus},
        }

    return files


def unpack(name, folder):
    with tarfile.open(shared(f"corpus/root/{name}.tar.gz")) as archive:
        archive.extractall(folder, **({"filter": "tar"} if hasattr(tarfile, "tar_filter") else {}))
    return folder
