"""What `vispipe serve` adds to the app: a socket, an HTTP server, a start and an end."""
