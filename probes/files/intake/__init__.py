"""Unpacks what `analyze` is given, and cleans its text for the readers. `walk.py` is the entry point."""
