"""A simulated GPU under PyTorch's real CUDA build, and the lab's steps on it."""
