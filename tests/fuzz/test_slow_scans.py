"""Lines on which a pattern once took time that grew with the cube of their length."""

import pytest

from fuzz.cpu_cap import cpu_cap
from fuzz.targets import TARGETS

LINES = {
    "JobLog": "".join(f"what():  {number}{'[a' * 990}\n" for number in range(20)),
    "step-lines": "step" + " " * 4000 + "x\n",
}


@pytest.mark.parametrize("name", LINES)
def test_a_line_that_invites_backtracking_ends(tmp_path, name):
    with cpu_cap(10):
        TARGETS[name].run(LINES[name].encode(), tmp_path)
