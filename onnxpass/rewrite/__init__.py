"""The pattern language, its matcher and the worklist driver."""
