"""Implements the `stallwatch` command. `main.py` lists its subcommands, and `commands/` has a module for each."""
