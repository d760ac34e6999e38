"""Our own kernels for the CPU, and the rewrites that make a compiled step use them."""
