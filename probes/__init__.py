"""Sources of samples: one module a probe, listed in `registry`."""
