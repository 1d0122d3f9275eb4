"""Reads what a job that hangs or has died leaves behind: its logs, Flight Recorder dumps, RAS reports and stacks."""
