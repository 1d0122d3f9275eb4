"""Finds functions by name in a job's ELF file, with no privileges, as a child process of `bpf/uprobes.py`.

Its standard input is the file, and its arguments are how the names start. It prints the offsets as JSON.
"""

import json
import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stallwatch.probes.sandbox import unprivileged
    from stallwatch.probes.symbols import elf
else:  # import the neighbours by path, without the rest of the package
    sys.path += [os.path.dirname(__file__), os.path.join(os.path.dirname(__file__), "..", "sandbox")]
    import elf
    import unprivileged

if __name__ == "__main__":
    unprivileged.give_up_privileges()
    os.nice(10)
    print(json.dumps(elf.Elf(0).function_offsets(sys.argv[1:])))
