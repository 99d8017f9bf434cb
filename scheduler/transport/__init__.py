"""How a call reaches a service: listening, who is calling, and errors on the wire."""
