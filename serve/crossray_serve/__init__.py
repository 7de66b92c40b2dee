"""The search service on Ray Serve.

Each layer imports only those listed after it:

- `hosting` starts and stops a service.
- `controller` follows the registry and rolls out releases.
- `deployments` holds the Ray Serve deployments: ingress, encoders and shards.
- `api` is the HTTP application.
- `routing` sends each request to the encoders of one release.
- `settings`, `metrics` and `errors` are shared by all layers.
"""
