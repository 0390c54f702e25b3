"""What several families of passes share. It holds no pass."""
