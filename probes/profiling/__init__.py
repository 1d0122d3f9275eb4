"""Holds the probes that sample stacks: on perf events, or through py-spy."""
