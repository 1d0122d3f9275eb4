"""Holds the BPF programs, the two BPF loaders (libbpf and bcc), and the code that reads their maps."""
