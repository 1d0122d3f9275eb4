"""Gets the answers of many nodes, from files or over ClusterShell, and fits their verdicts on one screen."""
