"""This package describes a decoder as blocks of layers, and runs it one block at a time."""
