"""Showing models and results: in the terminal, as JSON and as HTML."""
