"""Runs the daemon for hours over healthy real programs, none of which any other test or threshold rests on."""
