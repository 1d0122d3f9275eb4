"""`stallwatch top`."""
