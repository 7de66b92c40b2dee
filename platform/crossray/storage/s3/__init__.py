"""Paths, requests and leases on S3. Only boto3 talks to S3, so its settings apply to every file format."""
