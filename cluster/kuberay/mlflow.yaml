apiVersion: apps/v1
kind: Deployment
metadata: {name: mlflow}
spec:
  selector:
    matchLabels: {app: mlflow}
  template:
    metadata:
      labels: {app: mlflow}
    spec:
      securityContext: {runAsNonRoot: true}
      containers:
        - name: mlflow
          image: crossray-cpu
          command: [mlflow, server, --host, 0.0.0.0, --port, "5000", --workers, "2"]
          envFrom:
            - configMapRef: {name: crossray}
            - secretRef: {name: crossray-mlflow} # MLflow's UI reads the artifacts on S3
          env:
            - {name: MLFLOW_BACKEND_STORE_URI, value: "postgresql+psycopg2://mlflow@mlflow-postgres/mlflow"}
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: crossray-postgres, key: POSTGRES_PASSWORD}
            # By default MLflow rejects a short service name in the Host header.
            - {name: MLFLOW_SERVER_ALLOWED_HOSTS, value: "mlflow:5000,localhost:*,127.0.0.1:*"}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
          ports:
            - containerPort: 5000
          startupProbe:
            httpGet: {path: /health, port: 5000}
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /health, port: 5000}
          livenessProbe:
            httpGet: {path: /health, port: 5000}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
      enableServiceLinks: false # service links would set MLFLOW_PORT to a URL
---
apiVersion: v1
kind: Service
metadata: {name: mlflow}
spec:
  selector: {app: mlflow}
  ports:
    - port: 5000
---
# MLflow has no authentication here, so any client that reaches it can change the champion alias.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: mlflow}
spec:
  podSelector:
    matchLabels: {app: mlflow}
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/is-ray-node: "yes"}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: mlflow-postgres}
spec:
  serviceName: mlflow-postgres
  selector:
    matchLabels: {app: mlflow-postgres}
  template:
    metadata:
      labels: {app: mlflow-postgres}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: postgres
          image: postgres:17
          envFrom:
            - secretRef: {name: crossray-postgres}
          env:
            - {name: POSTGRES_USER, value: mlflow}
            - {name: PGDATA, value: /data/postgres}
          readinessProbe:
            tcpSocket: {port: 5432}
          volumeMounts:
            - {name: data, mountPath: /data}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata: {name: mlflow-postgres}
spec:
  selector: {app: mlflow-postgres}
  ports:
    - port: 5432
