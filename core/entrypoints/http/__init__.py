"""The HTTP server: routes, authentication, limits and its life cycle."""
