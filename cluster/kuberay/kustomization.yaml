# Needs the KubeRay operator. Copy the .example files without that suffix, fill them in, then run: kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - mlflow.yaml
  - network-policy.yaml
  - raycluster.yaml
  - rayjob.yaml
  - rayservice.yaml
  - retrain.yaml
images:
  - {name: crossray-cpu, newName: registry.example.com/crossray, newTag: cpu}
  - {name: crossray-cuda, newName: registry.example.com/crossray, newTag: cuda}
configMapGenerator:
  - name: crossray
    literals:
      - CROSSRAY_HOME=s3://crossray/workspace
      - MLFLOW_TRACKING_URI=http://mlflow:5000
      - AWS_DEFAULT_REGION=us-east-1
secretGenerator:
  - {name: crossray, envs: [secrets.env]}
  - {name: crossray-mlflow, envs: [mlflow.env]}
  - {name: crossray-postgres, envs: [postgres.env]}
generatorOptions:
  disableNameSuffixHash: true # kustomize would not rename them inside Ray's resources
