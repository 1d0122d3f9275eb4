"""The fault lab: stages faults on this machine and in emulated guests, and scores the verdicts. See docs/lab.md."""
