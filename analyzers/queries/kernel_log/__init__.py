"""Answers the cases' questions about the kernel's log."""
