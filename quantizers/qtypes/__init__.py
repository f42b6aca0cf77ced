"""This package defines quantization types, and quantizes one matrix to one of them."""
