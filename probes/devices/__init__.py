"""Identifies accelerators, disks and PCI functions, for the live probes and the file readers alike."""
