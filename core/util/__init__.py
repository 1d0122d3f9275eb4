"""Small helpers that every layer uses: CPU lists, histograms, ids, profiles, times and durations."""
