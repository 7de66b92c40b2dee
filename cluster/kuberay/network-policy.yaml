# Ray's nodes reach each other on every port. Torch's rendezvous and HAProxy's statistics have no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: ray}
spec:
  podSelector:
    matchLabels: {ray.io/is-ray-node: "yes"}
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/is-ray-node: "yes"}
    - ports: [{port: 8000}] # the search service, which checks CROSSRAY_API_KEY
    - ports: [{port: 8265}] # the dashboard and the Jobs API, which check Ray's token
      from:
        - podSelector: # the pods that submit jobs
            matchExpressions: [{key: batch.kubernetes.io/job-name, operator: Exists}]
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: mlflow-postgres}
spec:
  podSelector:
    matchLabels: {app: mlflow-postgres}
  ingress:
    - ports: [{port: 5432}]
      from:
        - podSelector:
            matchLabels: {app: mlflow}
