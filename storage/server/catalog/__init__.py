"""The catalog says which blobs are present and when each was last used. Eviction works on it alone.

`interface` defines it. `disk` implements it for blobs on this machine, and `bucket` for blobs in S3.
"""
