"""Reads the node's accelerators. Each vendor has a folder, and `backend.py` says what that must hold."""
