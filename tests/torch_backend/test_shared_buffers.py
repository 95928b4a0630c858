"""DDP's buckets and FSDP2's buffers in shared memory."""

import importlib

import pytest

from support.job import run_job
from support.pytorch import parametrize_torch_versions


def run_program(rank, size, name):
    getattr(importlib.import_module("shared_buffer_programs"), name)()


@parametrize_torch_versions
def test_ddp_buckets_are_zero_copy_and_forks_do_not_copy_them(torch_version):
    run_job(run_program, 2, "train_with_ddp", torch_version=torch_version)


@parametrize_torch_versions
def test_fsdp_buffers_are_zero_copy(torch_version):
    run_job(run_program, 4, "train_with_fsdp", torch_version=torch_version)


@parametrize_torch_versions
def test_fsdp_may_be_imported_after_initialization(torch_version):
    run_job(run_program, 2, "train_with_fsdp", torch_version=torch_version, use_exec=True)


@pytest.mark.gpu
def test_cuda_buckets_are_unaffected():
    run_job(run_program, 2, "train_on_gpu", torch_version="oldest", layout="cuda_ipc")
