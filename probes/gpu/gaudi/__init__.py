"""Reads Intel Gaudi cards from sysfs, and through HLML where that is installed."""
