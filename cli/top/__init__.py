"""Implements the terminal interface of `stallwatch top`, with Textual.

Answers come from `feeds.py`, or from `cursor.py` for a time in the past, and are held in `state.py`. `app.py` binds the
keys, and `screens.py` lays out the widgets. The rows and columns of the panels are in `panels.py`, and for GPUs and PCI
devices in `device_panels.py`: add a column there.
"""
