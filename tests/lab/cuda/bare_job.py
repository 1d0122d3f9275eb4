"""Launches kernels on the simulated GPU with no framework: `launch`, `load` and `sync` in the order given, for good."""

import ctypes
import sys
import time

LAUNCHES, THREADS, LOAD_S = 200, 1024 * 15_000, 0.05


class Dim3(ctypes.Structure):
    _fields_ = (("x", ctypes.c_uint), ("y", ctypes.c_uint), ("z", ctypes.c_uint))


def main(actions):
    runtime, grid, block = ctypes.CDLL("libcudart.so.13"), Dim3(THREADS // 1024, 1, 1), Dim3(1024, 1, 1)
    while True:
        for action in actions:
            if action == "launch":
                for _ in range(LAUNCHES):
                    runtime.cudaLaunchKernel(None, grid, block)
            elif action == "load":
                time.sleep(LOAD_S)
            else:
                runtime.cudaStreamSynchronize(None)


main(sys.argv[1:])
