"""Probes of memory: reclaim and limits, NUMA nodes, and where the pages of each rank lie."""
