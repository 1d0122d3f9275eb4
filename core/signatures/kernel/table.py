"""Joins the tables of the kernel's signatures."""

from stallwatch.signatures.kernel import disks, gpus, iommu, machine, memory, nics, pcie, remote, tasks

_TABLES = (memory, pcie, iommu, disks, remote, nics, machine, gpus, tasks)
SIGNATURES = tuple(one for table in _TABLES for one in table.SIGNATURES)
