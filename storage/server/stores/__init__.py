"""A store reads and writes whole blobs. It joins a place for their bytes (`blobs`) with a `catalog` of them."""
