"""What the end of an attempt means: the job ends, or it waits for another."""
