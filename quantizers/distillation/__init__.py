"""`effort: best`: tuning a rounded model against the float one."""
