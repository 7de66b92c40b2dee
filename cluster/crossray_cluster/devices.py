"""The torch device of a Ray worker."""

from crossray.errors import SystemFailure


def get_assigned_device() -> str:
    """Return `cuda` if Ray assigned this worker a GPU, else `cpu`.

    Raise `SystemFailure` if torch cannot use the assigned GPU, instead of silently running on the CPU.
    """
    import ray

    gpu_ids = ray.get_gpu_ids()
    if not gpu_ids:
        return "cpu"
    import torch

    if not torch.cuda.is_available():
        raise SystemFailure(
            f"Ray assigned GPU {gpu_ids[0]} on the node {ray.util.get_node_ip_address()}, but torch "
            f"{torch.__version__} finds no CUDA device there. Check that the node has torch's CUDA build and a driver "
            "for it, and that its container sets NVIDIA_VISIBLE_DEVICES; or start the node with --num-gpus=0."
        )
    return "cuda"
