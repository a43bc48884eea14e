"""What the server knows about collections and about itself."""
