"""`effort: best` distils the float model into a few learned scales of the quantized one."""
