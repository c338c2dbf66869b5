"""The HTTP server: one module a protocol, over shared requests, responses and errors."""
