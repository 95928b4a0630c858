"""The barrier, and the monitored one, in which rank 0 reports the ranks that are late."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from .errors import WaitTimeoutError, convert_errors
from .launcher import Call, Launcher
from .work import Work

_TAG = 2**31 - 1
_CPU = torch.device("cpu")


def run_barrier(launcher: Launcher, opts: Any) -> Work | None:
    """In a group that uses a GPU it first waits for the current stream, as with NCCL."""
    device, timeout = opts.device, opts.timeout
    if device is not None and device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    elif launcher.cuda_stream is not None:
        torch.cuda.current_stream(launcher.cuda_stream.device).synchronize()
    call = Call(launcher.group.barrier, _CPU, [])
    if opts.asyncOp:
        return launcher.submit(call, True)
    if timeout.total_seconds() <= 0:
        launcher.submit(call, False)
    elif work := launcher.submit(call, True):
        with launcher.extend_timeout(timeout):
            try:
                work.wait(timeout)
            except WaitTimeoutError:
                # The library then fails the group, with a report that names the late ranks.
                launcher.handle.set_timeout(timeout.total_seconds())
                work.wait()
    launcher.wait_for_unpacking()
    return None


def run_monitored_barrier(launcher: Launcher, timeout: timedelta | None) -> None:
    """After `timeout` it aborts the group, so that every rank gets the report.

    None or a negative `timeout` selects the group's.
    """
    if timeout is None or timeout < timedelta(0):
        timeout = launcher.timeout
    group, deadline = launcher.group, time.monotonic() + timeout.total_seconds()
    message = np.zeros(1, np.uint8)
    with convert_errors(), launcher.extend_timeout(timeout):
        if group.rank != 0:
            group.send(message, 0, tag=_TAG)
            group.recv(message, 0, tag=_TAG)
            return
        peers = range(1, group.size)
        requests = [group.recv(message.copy(), peer, async_op=True, tag=_TAG) for peer in peers]
        late_ranks = []
        for peer, request in zip(peers, requests):
            try:
                request.wait(max(deadline - time.monotonic(), 0))
            except TimeoutError:
                late_ranks.append(str(peer))
        if late_ranks:
            subject = f"rank{'s' * (len(late_ranks) > 1)} {', '.join(late_ranks)}"
            report = f"{subject} failed to pass monitored_barrier in {timeout.total_seconds()} s"
            launcher.abort(report)
            raise WaitTimeoutError(report)
        for peer in peers:
            group.send(message, peer, tag=_TAG)
