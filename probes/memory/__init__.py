"""Reads memory: reclaim and limits, NUMA nodes, and the NUMA locality of each rank's pages."""
