# The service, on a dedicated cluster. It follows the champion alias, so change this file only for code or settings.
apiVersion: ray.io/v1
kind: RayService
metadata: {name: photos}
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: photos
        import_path: crossray_serve.hosting:from_config
        args:
          name: photos
          serving: {max_replicas: 8}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token, secretName: crossray}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          securityContext: &unprivileged {runAsNonRoot: true}
          containers:
            - name: ray
              image: crossray-cpu
              envFrom: &settings
                - configMapRef: {name: crossray}
                - secretRef: {name: crossray}
              env: &variables
                - name: CROSSRAY_NODE_GROUPS # must match the worker group below
                  value: '[{"cpus": 8, "max_nodes": 8}]'
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: 2, memory: 8Gi}
                limits: {cpu: 2, memory: 8Gi}
    workerGroupSpecs:
      - groupName: cpu
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            securityContext: *unprivileged
            containers:
              - name: ray
                image: crossray-cpu
                envFrom: *settings
                env: *variables
                resources:
                  requests: {cpu: 8, memory: 32Gi, ephemeral-storage: 50Gi}
                  limits: {cpu: 8, memory: 32Gi}
