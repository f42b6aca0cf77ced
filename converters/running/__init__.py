"""What the formats share in running a file on its stock engine."""
