"""The backend "hetu" of torch.distributed. `_hetu_runtime_torch` registers it."""
