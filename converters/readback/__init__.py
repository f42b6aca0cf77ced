"""What the formats share in reading files back, to hold them against the source."""
