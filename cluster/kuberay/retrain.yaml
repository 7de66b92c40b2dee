# Every Sunday night: train on the current data, index, and promote if the gate passes. Unchanged data is skipped.
apiVersion: batch/v1
kind: CronJob
metadata: {name: photos-retrain}
spec:
  schedule: "0 2 * * 0"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          restartPolicy: Never
          securityContext: {runAsNonRoot: true}
          containers:
            - name: submit
              image: crossray-cpu
              command: [crossray, submit, --address, "http://crossray-head-svc:8265", --]
              args: [run, "s3://crossray/photos", --name, photos, --no-serve]
              env:
                - {name: RAY_AUTH_MODE, value: token}
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: crossray, key: auth_token}
              resources:
                requests: {cpu: 250m, memory: 1Gi}
                limits: {memory: 1Gi}
