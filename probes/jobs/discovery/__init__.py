"""Decides which processes make up each job, and which of them are its ranks."""
