"""Reads the network: interfaces and RDMA ports."""
