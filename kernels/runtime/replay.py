"""A run of many short launches as one CUDA graph, where it comes again on the same memory.

Launching from Python takes longer than such kernels run. A graph holds the addresses of its
tensors, but not the tensors; torch's allocator gives a repeated call the same addresses.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .launch import may_be_rehearsed

# Of sets of addresses. No graph is ever dropped, so that no caller pays for capturing forever.
_MOST_PLACES = 8
Place = tuple[int, ...]


@dataclass
class Replayed:
    """`launches`, which must do nothing but launch kernels on its tensors, the same each time."""

    launches: Callable[..., None]
    graphs: dict[Place, torch.cuda.CUDAGraph] = field(default_factory=dict)
    recent: deque[Place] = field(default_factory=lambda: deque(maxlen=_MOST_PLACES))

    def __call__(self, *tensors: Tensor) -> None:
        if not _may_replay(tensors[0]):
            self.launches(*tensors)
            return
        place = tuple([x.data_ptr() for x in tensors])
        if place not in self.graphs and place in self.recent and len(self.graphs) < _MOST_PLACES:
            self.graphs[place] = self._captured(tensors)
        if place in self.graphs:
            self.graphs[place].replay()
        else:
            self.launches(*tensors)  # which builds the kernels
            self.recent.append(place)

    def _captured(self, tensors: tuple[Tensor, ...]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # In inference mode, the state that torch keeps for all graphs would be made read-only.
        with torch.inference_mode(False), torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.launches(*tensors)
            finally:
                graph.capture_end()
        return graph


def _may_replay(x: Tensor) -> bool:
    """Not within a caller's own capture, which takes the launches as they are."""
    on_current = x.is_cuda and x.get_device() == torch.cuda.current_device()
    return on_current and not (may_be_rehearsed() or torch.cuda.is_current_stream_capturing())
