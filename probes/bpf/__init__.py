"""The BPF programs, and their loader."""
