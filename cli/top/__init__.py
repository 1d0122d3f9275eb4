"""Implements the terminal interface of `stallwatch top`, with Textual.

Answers come from `feeds.py`, or from `cursor.py` for a time in the past, and are held in `state.py`. `app.py` binds the
keys, and `screens.py` has the widgets. `overview.py` shares the first screen among the verdicts and the tables of
`panels/`.
"""
