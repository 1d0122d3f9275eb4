"""Questions about a window of samples that several cases ask."""
