"""The `stallwatch` command."""
