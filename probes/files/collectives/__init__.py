"""Reads the logs, topology files and benchmark tables of NCCL and HCL."""
