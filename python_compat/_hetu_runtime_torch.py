"""Registers the backend "hetu" with torch.distributed.

Every `import torch` runs this, so it is outside the package, which loads numpy and the library.
"""

from __future__ import annotations

from typing import Any

import torch


class _PluginTable(dict[str, Any]):
    """Before 2.14, "cpu:gloo" gets no default backend if PyTorch's table has any key."""

    def keys(self) -> Any:
        return [name for name in self if name != "HETU"]


def register_backend() -> None:
    if not torch.distributed.is_available():
        return
    registry = torch.distributed.Backend
    registry.register_backend("hetu", _create_backend, extended_api=True, devices=["cpu", "cuda"])
    if not hasattr(registry, "_ensure_backend_registered"):
        registry._plugins = _PluginTable(registry._plugins)


def _create_backend(options: Any, _backend_options: object) -> object:
    if torch.__version__ < "2.11.0.dev0":
        raise RuntimeError(f'backend "hetu" needs PyTorch 2.11 or later, not {torch.__version__}')
    from hetu_runtime._torch.backend import create_backend

    return create_backend(options)
