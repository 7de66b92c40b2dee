# Build from the project's root directory:
#   docker build -f cluster/Dockerfile -t crossray:cpu .
#   docker build -f cluster/Dockerfile -t crossray:cuda --build-arg TORCH=cu132 .
# torch's CUDA wheels bring their own libraries, so both builds use the same base image; a node needs only the driver.
FROM python:3.14-slim-trixie
ARG TORCH=cpu

# torch.compile needs a compiler, KubeRay's probes need wget, and the VM launcher needs rsync and ssh.
RUN apt-get update && apt-get install -y --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* && useradd --create-home --uid 1000 ray

COPY constraints.txt /source/
# PyTorch's index lacks the pinned versions of torch's dependencies, so the next install fetches those.
RUN pip install --no-cache-dir --no-deps --constraint /source/constraints.txt --index-url "https://download.pytorch.org/whl/${TORCH}" torch
COPY pyproject.toml setup.cfg README.md /source/
COPY platform /source/platform
COPY cluster/crossray_cluster /source/cluster/crossray_cluster
COPY jobs /source/jobs
COPY serve /source/serve
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[postgres]"

ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled MLFLOW_DISABLE_TELEMETRY=true \
    RAY_worker_niceness=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /home/ray
# A Ray head queries the cloud's metadata addresses unless its home directory has this file.
RUN echo '{}' > ray_bootstrap_config.yaml
CMD ["crossray", "--help"]
