"""Defines the types of the public JSON and of the stored history. Fields are only ever added, each with a default."""
