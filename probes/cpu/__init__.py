"""Reads the CPUs' load, clocks, idle states, interrupts and pressure."""
