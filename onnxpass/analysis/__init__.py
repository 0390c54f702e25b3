"""Symbolic inference of types, shapes and the contents of small integer tensors."""
