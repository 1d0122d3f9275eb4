"""Holds the small helpers that every layer uses: CPU lists, histograms, ids, profiles, times and durations."""
