"""Runs the probes: when each is due, its deadline, and how often the node is sampled."""
