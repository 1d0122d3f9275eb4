"""Reads the PCI tree and the IOMMU."""
