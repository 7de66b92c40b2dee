"""The Ray Serve deployments that handle requests: the ingress, the encoders and the index shards."""
