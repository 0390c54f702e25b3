"""Passes, their registry, pipeline text, and the manager that runs and verifies them."""
