"""This package has the matmuls and inner loops, behind the same functions on every device."""
