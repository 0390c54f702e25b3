__version__ = "0.2.0"

FORMAT_VERSION = 1
"""The version of every JSON result."""
