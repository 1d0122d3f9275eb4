"""Lists the signatures of the kernel's log, in one table for each subsystem."""
