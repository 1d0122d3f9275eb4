"""A pseudo-terminal, for what only a terminal is shown."""

import fcntl
import os
import re
import select
import struct
import termios

from support.command import wait_for


class Pty:
    def __init__(self, stage):
        self._ours, self.theirs = os.openpty()
        stage.callback(self.hang_up)
        stage.callback(os.close, self.theirs)
        self._stage, self._output = stage, b""
        fcntl.ioctl(self.theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))

    def start(self, *command, **options):
        """With this as its controlling terminal."""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs)
        return self._stage.start(*command, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY), **streams, **options)

    def hang_up(self):
        """Closes our end, as a dropped ssh connection does."""
        ours, self._ours = self._ours, None
        if ours is not None:
            os.close(ours)

    def text(self):
        while select.select([self._ours], [], [], 0)[0]:
            self._output += os.read(self._ours, 1 << 16)
        return self._output.decode(errors="replace")

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def wait_for(self, pattern):
        return wait_for(lambda: re.search(pattern, self.text()), self.text)
