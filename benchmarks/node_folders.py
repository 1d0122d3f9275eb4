"""Times `analyze` on the folders of many nodes, beside `analyze` on one of them, and checks whom it names."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from commands import measured

from harness import STALLWATCH
from support.files import node_folders


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2000)
    nodes = parser.parse_args().nodes
    with tempfile.TemporaryDirectory(prefix="stallwatch-") as folder:
        planted = node_folders(Path(folder), nodes)
        text, as_json = (measured(STALLWATCH, "analyze", folder, *flags) for flags in ((), ("--json",)))
        one = measured(STALLWATCH, "analyze", Path(folder, planted[0]))
    named = sum(node in text.output for node in planted)
    print(
        f"{nodes} nodes: {text.output.count(chr(10))} lines, which name {named} of 3 planted nodes;"
        f" {text.cpu_s:.1f} s of CPU, {text.cpu_s / one.cpu_s:.0f} times that of one node; {text.peak_mib:.0f} MiB."
        f" As JSON: {len(json.loads(as_json.output)['verdicts'])} verdicts, {as_json.peak_mib:.0f} MiB"
    )
    return named != len(planted)


if __name__ == "__main__":
    sys.exit(main())
