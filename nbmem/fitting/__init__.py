"""Will it fit: runs tiny batches, follows memory after each operator, and extrapolates each one."""
