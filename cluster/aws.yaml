# For Ray's VM launcher: `ray up cluster/aws.yaml`, then `ray dashboard cluster/aws.yaml` for `crossray submit`.
# Nodes reach S3 through their instance profile. Run the MLflow server separately.
cluster_name: crossray
max_workers: 8
idle_timeout_minutes: 5
provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
docker:
  image: registry.example.com/crossray:cuda
  container_name: crossray
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env NVIDIA_VISIBLE_DEVICES=all # the launcher selects NVIDIA's runtime, which exposes no GPU without this
    # This must match the worker types below.
    - --env CROSSRAY_NODE_GROUPS='[{"cpus":8,"max_nodes":4},{"cpus":16,"gpus":1,"max_nodes":4}]'
    - --env AWS_EC2_METADATA_DISABLED=false
    - --env AWS_DEFAULT_REGION=us-east-1
    - --env CROSSRAY_HOME=s3://crossray/workspace
    - --env MLFLOW_TRACKING_URI=http://mlflow.example.com:5000
# Generate each file with `openssl rand -hex 32`.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/.crossray_api_key: ~/.crossray_api_key
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m7a.xlarge
      # CUDA 13 needs driver 580 or later, and the launcher's default image has an older one.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: &profile {Name: crossray} # may read and write the bucket; the head's also starts instances and reads SSM parameters
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  cpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8}
    node_config: {InstanceType: m7a.2xlarge, ImageId: *image, IamInstanceProfile: *profile, BlockDeviceMappings: *disk}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot} # a job resumes when an instance is reclaimed
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    CROSSRAY_API_KEY=$(cat ~/.crossray_api_key) ray start --head --port=6379 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
