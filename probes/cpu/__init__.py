"""Probes of the CPUs: their load, clocks, idle states, interrupts and pressure."""
