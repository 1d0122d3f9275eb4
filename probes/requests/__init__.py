"""Times the requests of servers from the kernel."""
