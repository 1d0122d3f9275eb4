"""A job that spends its time on known lines: `two_lines.py KIND [PATH...]`. A comment names each of those lines."""

import os
import sys
import threading
import time

NEVER = threading.Event()


def sleeps():
    while True:
        time.sleep(0.03)  # long sleep
        time.sleep(0.01)  # short sleep


def waits_in_a_library():
    """Each wait is under the same innermost frame, which is the standard library's."""
    while True:
        first()
        second()


def first():
    NEVER.wait(0.03)  # long wait
    NEVER.wait(0.01)  # short wait


def second():
    NEVER.wait(0.02)  # other wait
    NEVER.wait(0.02)  # last wait


def computes():
    while True:
        os.getrandom(3 << 16)  # long draw
        os.getrandom(1 << 16)  # short draw


def computes_until_input_ends():
    threading.Thread(target=computes, daemon=True).start()
    sys.stdin.read()


def everything():
    for kind in (sleeps, waits_in_a_library):
        threading.Thread(target=kind).start()
    computes()


def calls(*paths):
    """Sleeps in a function of each of these files in turn, under this one."""
    naps = []
    for path in paths:
        names = {"time": time}
        exec(compile("def nap():\n    pass\n    time.sleep(0.005)", path, "exec"), names)
        naps.append(names["nap"])
    while True:
        for nap in naps:
            nap()  # call


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
