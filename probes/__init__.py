"""Makes samples from the live node and from files. `registry.py` lists the probes."""
