"""AMD's MIGraphX, through its Python module or its C library."""
