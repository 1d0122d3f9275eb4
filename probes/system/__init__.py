"""Reads what concerns the node as a whole: its identity, its tuning and its kernel log."""
