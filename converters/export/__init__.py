"""The formats share this code for planning and writing files."""
