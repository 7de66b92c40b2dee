"""The HTTP application: routes, request and response bodies, middleware and error handling."""
