"""The description of a decoder, its forward pass, and sampling from it."""
