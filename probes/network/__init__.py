"""Probes of the network: interfaces and RDMA ports."""
