"""Serves Prometheus metrics. Only a daemon with `--metrics` imports this."""
