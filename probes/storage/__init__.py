"""Reads storage: block devices, NVMe health, I/O limits, remote mounts, RAID and volumes."""
