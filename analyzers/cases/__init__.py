"""One module a case, listed in `stallwatch.analyzers.registry`."""
