"""The server: matching, leases, storage and the services in front of them."""
