"""Defines the samples that probes, file readers and recordings yield. Analyzers know nothing else.

Those of `devices.py`, `environment.py` and `ranks.py` are imported from their own modules.

A sample tells a state, or what happened in the `span_s` before its `clock`: counters are turned into
differences where they are read. `None` always means unknown. These types are the stored format, so a
field is only ever added, with a default.
"""

from stallwatch.samples.cpus import *
from stallwatch.samples.exits import *
from stallwatch.samples.fabric import *
from stallwatch.samples.frames import *
from stallwatch.samples.jobs import *
from stallwatch.samples.memory import *
from stallwatch.samples.pauses import *
from stallwatch.samples.profiles import *
from stallwatch.samples.queues import *
from stallwatch.samples.settings import *
from stallwatch.samples.steps import *
from stallwatch.samples.storage import *
