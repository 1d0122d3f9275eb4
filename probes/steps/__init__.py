"""Follows the training steps of jobs: their times, phases and pauses, and the baseline of each rank."""
