"""What a view is: its definition, its status, and how views depend on each other. Pure."""
