"""Checks stallwatch against CUDA's own measurements, on a machine with an NVIDIA GPU."""
