"""The change stream, its cuts, and reads at a cut."""
