"""Builds what the store keeps of each tick, and summarises or compares stored periods."""
