"""Reads what servers say of themselves, and how they started."""
