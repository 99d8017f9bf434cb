"""The places that hold blobs' bytes: files, an S3 bucket, and blobs that are still arriving.

Nothing here knows which blobs are present. Only `catalog` does.
"""
