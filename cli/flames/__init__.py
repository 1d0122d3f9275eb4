"""Turns folded stacks into flame graphs, and into the formats that other tools read."""
