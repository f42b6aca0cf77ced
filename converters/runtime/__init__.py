"""This package has the interface to the inference engines, and the code that they share."""
