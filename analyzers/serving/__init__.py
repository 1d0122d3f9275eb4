"""Learns a server's usual latency, and tells how and why it has changed."""
