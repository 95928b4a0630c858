"""What the backend's two classes have in common, besides the collectives."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import Backend
from torch._C._dynamo import eval_frame

from .._native import ALL_REDUCE
from .collectives import Collectives
from .launcher import Launcher


class CommonBackend(Collectives):
    def _connect(self, options: Any) -> None:
        self._rank, self._size = options.group_rank, options.group_size
        self._launcher = Launcher(options)

    @property
    def supports_coalescing(self) -> bool:
        """If true, `batch_isend_irecv` returns one work, as with NCCL, not one for each call."""
        return bool(torch.cuda.is_initialized())

    @property
    def options(self) -> Any:
        return Backend.Options("hetu", self._launcher.timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        self._launcher.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def eager_connect_single_device(self, device: Any) -> None:
        """Initializes the GPU of `device_id` now, so that any two ranks can make the first call."""
        tensor = torch.zeros(1, device=device)
        self._launcher.run_collective(ALL_REDUCE, tensor, tensor, is_async=False)

    def getBackendName(self) -> str:
        return "hetu"

    def abort(self) -> None:
        self._launcher.abort(None)

    def shutdown(self) -> None:
        self._launcher.close()

    def _get_sequence_number_for_group(self) -> int:
        return self._launcher.call_count

    def _set_sequence_number_for_group(self) -> None:
        """The count starts at 0 on every rank, so the ranks have nothing to agree on."""


def hide_from_dynamo(*classes: type) -> None:
    """Keeps `torch.compile` from tracing the methods that C++ calls, and all that they call."""
    skip = eval_frame._FrameAction.SKIP
    strategy = eval_frame._FrameExecStrategy(skip, skip)
    for base in {base for derived in classes for base in derived.__mro__}:
        for member in vars(base).values():
            if code := getattr(getattr(member, "fget", member), "__code__", None):
                eval_frame.set_code_exec_strategy(code, strategy)
