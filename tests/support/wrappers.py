"""The ways in which a program's output gets wrapped on its way to a ticket. Each takes a text, and returns another."""

import html
import json
import re
import subprocess
import textwrap


def rows(text):
    return text.removesuffix("\n").split("\n")


def each_line(change):
    """`change` takes a line and its number."""
    return lambda text: "".join(f"{change(line, number)}\n" for number, line in enumerate(rows(text), 1))


def prefixed(prefix):
    """`{n}` stands for the line's number, and `{clock}` for a time of day that rises with it."""
    return each_line(lambda line, n: prefix.format(n=n, clock=clock(n)) + line)


def clock(seconds):
    return f"{1 + seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def docker(line, number):
    record = json.dumps({"log": f"{line}\n", "stream": "stdout", "time": f"2026-12-25T{clock(number)}.123456789Z"})
    return record.replace("<", "\\u003c").replace(">", "\\u003e")


def journal_fields(line, number, host="gpu17", tag="bash"):
    message = line if line.replace("\t", "").isprintable() else list(line.encode())
    time = str((1_798_000_000 + number) * 10**6)
    return {"__REALTIME_TIMESTAMP": time, "_HOSTNAME": host, "MESSAGE": message, "SYSLOG_IDENTIFIER": tag}


def containerd(line, number):
    """It splits a long line into partial records."""
    pieces = [line[at : at + 150] for at in range(0, len(line), 150)] or [""]
    flags = "P" * (len(pieces) - 1) + "F"
    return "\n".join(
        f"2026-12-25T{clock(number)}.5Z stdout {flag} {piece}" for flag, piece in zip(flags, pieces, strict=True)
    )


def fold(*options):
    def run(text):
        done = subprocess.run(["fold", *options], input=text.encode(), capture_output=True, check=True)
        return done.stdout.decode(errors="replace")

    return run


def as_mail(width):
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False, replace_whitespace=False)
    return each_line(lambda line, _: wrapper.fill(line))


def trimmed(text):
    return re.sub(r"[ \t]+$", "", text, flags=re.MULTILINE)


# They can be undone exactly, in any number and order.
PREFIXES = {
    "indented": prefixed("    "),
    "indented by a tab": prefixed("\t"),
    "quoted": prefixed("> "),
    "quoted twice": lambda text: trimmed(prefixed(">> ")(text)),
    "pdsh": prefixed("gpu17: "),
    "pdsh, by address": prefixed("10.0.3.17: "),
    "clush": prefixed("gpu-17.rack2.example.org: "),
    "parallel --tag": prefixed("gpu17\t"),
    "srun": prefixed("3: "),
    "srun, padded": prefixed("  0: "),
    "torchrun": prefixed("[default0]:"),
    "rank": prefixed("[rank3]: "),
    "mpirun": prefixed("[1,0]<stdout>:"),
    "Open MPI 5": prefixed("[prterun-gpu17-4711@1,0]<stdout>: "),
    "MPICH": prefixed("[0] "),
    "Ray": prefixed("\x1b[36m(RayTrainWorker pid=4711, ip=10.0.3.17)\x1b[0m "),
    "kubectl --prefix": prefixed("[pod/trainer-0/pytorch] "),
    "kubectl --timestamps": prefixed("2026-12-25T{clock}.123456789Z "),
    "docker compose": prefixed("\x1b[33mtrainer-1  | \x1b[0m"),
    "GitHub Actions": prefixed("test\tRun the burn-in\t2026-12-25T{clock}.1234567Z "),
    "Jenkins": prefixed("[2026-12-25T{clock}.123Z] "),
    "time of day": prefixed("{clock} "),
    "ts": prefixed("Dec 25 {clock} "),
    "Python's logging": prefixed("2026-12-25 {clock},123 - collect.py:33 - INFO - "),
    "syslog": prefixed("Dec 25 {clock} gpu17 collect.sh[4711]: "),
    "journalctl -o short-iso": prefixed("2026-12-25T{clock}+0000 gpu17 bash[4711]: "),
    "grep -n": prefixed("{n}:"),
    "grep -H": prefixed("logs/node.log:"),
    "cat -n": prefixed("{n:6}\t"),
    "diff": prefixed("+"),
    "double spaced": each_line(lambda line, _: f"{line}\n"),
    "containerd": each_line(containerd),
    "Docker's json-file": each_line(docker),
    "journalctl -o json": each_line(lambda line, number: json.dumps(journal_fields(line, number))),
}
# They are done last, when the text is shown or saved.
FINISHES = {
    "padded": each_line(lambda line, _: line.ljust(200)),
    "a space at each end": each_line(lambda line, _: f"{line} "),
    "trimmed": trimmed,
    "tabs expanded": str.expandtabs,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\r", " ").replace("\n", "\r"),
    "colours": each_line(lambda line, _: f"\x1b[38:5:196m{line}\x1b[m\x1b[K"),
    "cat -v": each_line(lambda line, _: f"^[[1m{line}^[[0m^M"),
    "web page": lambda text: html.escape(text, quote=False),
    "script": lambda text: (
        'Script started on 2026-12-25 01:47:03+00:00 [TERM="xterm"]\n\x1b[?2004h$ sh collect.sh\r\n'
        + "\x1b[?2004l\r"
        + text.replace("\n", "\r\r\n")
        + '\nScript done on 2026-12-25 01:47:09+00:00 [COMMAND_EXIT_CODE="0"]\n'
    ),
    "code fence": lambda text: f"The job is slow since Monday.\n\n```text\n{text}\n```\n\nAny idea? Thanks, Kim\n",
}
# Where a line ends is lost.
WRAPS = {
    **{f"fold -w{width}": fold(f"-w{width}") for width in (60, 80, 100, 132)},
    "terminal": lambda text: trimmed(fold("-w80")(text.expandtabs())),
    "fold -s": fold("-s", "-w80"),
    "mail": as_mail(72),
}
