"""Holds the signatures: the messages of other programs that show a fault, as data, in one small table for each source.

A reader finds a signature's pattern, and yields a `Match`. The engine turns that into a finding of the signature's
case, so a new signature needs no code. `table.py` joins the tables.
"""
