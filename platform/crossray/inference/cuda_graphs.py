"""Runs small batches as CUDA graphs. Launching a query's kernels one by one takes longer than executing them."""

import torch

from crossray.model.towers.base import Tower
from crossray.model.towers.batch import TowerInputs, TowerOutput

MAX_CUDA_GRAPH_BATCH_SIZE = 32  # in larger batches, the execution time hides the launch overhead


class CudaGraphRunner:
    """Replays a tower's forward pass from CUDA graphs, one for each batch size that is a power of two.

    All graphs read the same static input buffers. A batch may leave stale rows and tokens in them, but those do not
    affect its output, because rows are independent and the tower ignores trailing padding.
    """

    @torch.inference_mode()
    def __init__(self, tower: Tower) -> None:
        """Capture the graphs of `tower`. No other thread of the process may use the GPU during the capture."""
        max_length, device = tower.spec.max_sequence_length, tower.device
        row_shape: tuple[int, ...]
        if preprocessing := tower.spec.image_preprocessing:
            row_shape, dtype = (preprocessing.resize.height, preprocessing.resize.width, 3), torch.uint8
        else:
            row_shape, dtype = (max_length,), torch.long
        self._values = torch.zeros(MAX_CUDA_GRAPH_BATCH_SIZE, *row_shape, dtype=dtype, device=device)
        self._lengths = torch.full((MAX_CUDA_GRAPH_BATCH_SIZE,), max_length, device=device)
        # The graph and its static output, by the base-2 logarithm of the batch size.
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, TowerOutput]] = {}
        memory_pool = torch.cuda.graph_pool_handle()
        # The largest graph is captured first, so that the smaller ones reuse its memory.
        for exponent in reversed(range(MAX_CUDA_GRAPH_BATCH_SIZE.bit_length())):
            inputs = TowerInputs(self._values[: 2**exponent], self._lengths[: 2**exponent])
            graph = torch.cuda.CUDAGraph()
            tower(inputs)  # a warm-up, because the CUDA libraries cannot select their kernels during a capture
            with torch.cuda.graph(graph, memory_pool, capture_error_mode="thread_local"):
                self._graphs[exponent] = graph, tower(inputs)

    def __call__(self, inputs: TowerInputs) -> TowerOutput:
        """Return the tower's output for `inputs`. It is a view of a static buffer, which the next call overwrites."""
        row_count, row_length = inputs.values.shape[:2]
        self._values[:row_count, :row_length] = inputs.values
        self._lengths[:row_count] = inputs.lengths
        graph, output = self._graphs[(row_count - 1).bit_length()]
        graph.replay()
        return output.map_tensors(lambda tensor: tensor[:row_count])
