"""Parses file formats, for the probes and for `analyze`. `intake/` opens the files, and the readers do no I/O."""
