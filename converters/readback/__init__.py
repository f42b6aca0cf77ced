"""Read an artifact's files back, in a form that all formats share, to compare with the source."""
