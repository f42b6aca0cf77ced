"""This package does arithmetic on tensors, and knows no files, recipes or engines."""
