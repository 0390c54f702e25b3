"""The intermediate representation: graphs, values, types, tensors and the undo journal."""
