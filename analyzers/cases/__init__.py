"""Holds one module for each case. `stallwatch.analyzers.registry` lists them."""
