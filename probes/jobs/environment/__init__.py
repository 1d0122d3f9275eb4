"""Holds the `job-view` probe, which reads what a running job sees from inside its container."""
