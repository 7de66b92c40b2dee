"""Hardware queries that run on the node that will do the work. They import torch only when they are called."""

from crossray.model.spec import Precision


def has_cuda() -> bool:
    """Return whether torch can use a GPU on this node."""
    import torch

    return torch.cuda.is_available()


def get_local_precision() -> Precision:
    """Return the fastest precision of this node's best device."""
    from crossray.model.device import choose_device, choose_precision

    return choose_precision(choose_device())


def is_int8_supported_locally() -> bool:
    """Return whether this node can run the int8 engine."""
    from crossray.inference.int8 import is_int8_supported

    return is_int8_supported()


def measure_local_flops_per_second(precision: Precision, thread_count: int) -> float:
    """Time a matrix product in `precision` on this node's best device, with `thread_count` CPU threads."""
    import torch

    from crossray.model.device import choose_device, measure_flops_per_second

    previous_thread_count = torch.get_num_threads()  # this may be the calling program's process
    torch.set_num_threads(thread_count)
    try:
        return measure_flops_per_second(choose_device(), precision)
    finally:
        torch.set_num_threads(previous_thread_count)
