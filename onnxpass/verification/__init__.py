"""Verifying a stage of a pipeline so that each of its changes is seen to be right."""
