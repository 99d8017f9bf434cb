"""Which bots could run which jobs, and why the others could not."""
