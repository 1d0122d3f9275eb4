"""Measures how far each rank is ahead of its GPU, in short bursts of uprobes on CUDA and HIP."""
