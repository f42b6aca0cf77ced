"""A folder in Hugging Face's layout, checked once and then read lazily."""
