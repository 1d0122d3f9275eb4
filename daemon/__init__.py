"""Runs the probes, keeps the store and answers on the socket."""
