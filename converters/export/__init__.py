"""What the formats share in planning and writing files."""
