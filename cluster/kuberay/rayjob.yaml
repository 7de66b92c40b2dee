# The first release: prepare, train, index and promote. If it is submitted again, it resumes.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: photos-first-release}
spec:
  entrypoint: crossray run s3://crossray/photos --name photos --no-serve
  clusterSelector: {ray.io/cluster: crossray}
