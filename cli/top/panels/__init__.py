"""Defines the panels of `top`: the tables of jobs, steps, servers, GPUs and the rest of the node.

A panel is a function from one answer to rows of cells, and knows nothing of widgets. To add a column, define a `Column`
beside its panel, list it in the panel's `Table`, and give the rows a cell for it. `table.py` finds room for it.
"""
