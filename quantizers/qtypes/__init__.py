"""What a format can store, and rounding one matrix onto it."""
