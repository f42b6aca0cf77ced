"""Products and inner loops, behind the same few functions on every device."""
