"""Reads processes and cgroups from `/proc` and `/sys`, for every probe that needs them."""
