# The cluster for jobs. Its worker groups scale from zero. KubeRay adds the probes for Ray's processes.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: crossray}
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token, secretName: crossray}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"} # the head runs only the drivers, which hold the item table in memory
    template:
      spec:
        securityContext: &unprivileged {runAsNonRoot: true}
        containers:
          - name: ray
            image: crossray-cpu
            envFrom: &settings
              - configMapRef: {name: crossray}
              - secretRef: {name: crossray}
            env:
              - name: CROSSRAY_NODE_GROUPS # must match the worker groups below
                value: '[{"cpus": 8, "max_nodes": 8}, {"cpus": 12, "gpus": 1, "max_nodes": 4}]'
            resources:
              requests: {cpu: 4, memory: 16Gi}
              limits: {cpu: 4, memory: 16Gi}
  workerGroupSpecs:
    - groupName: cpu
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: *unprivileged
          containers:
            - name: ray
              image: crossray-cpu
              envFrom: *settings
              resources:
                requests: {cpu: 8, memory: 32Gi, ephemeral-storage: 50Gi}
                limits: {cpu: 8, memory: 32Gi}
    - groupName: gpu # training and embedding wait for this group; without GPUs, delete it here and in CROSSRAY_NODE_GROUPS
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          securityContext: *unprivileged
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: crossray-cuda
              envFrom: *settings
              resources:
                requests: {cpu: 12, memory: 48Gi, nvidia.com/gpu: 1, ephemeral-storage: 50Gi}
                limits: {cpu: 12, memory: 48Gi, nvidia.com/gpu: 1}
