"""PyTorch's own `distributed_test.py`: each test that passes on Gloo must pass on the backend."""

import json
from collections import Counter

import pytest

from support.job import run_job
from support.process import TIMEOUT
from support.pytorch import parametrize_torch_versions

#: The tests that assert Gloo's name or wording, each with its reason.
GLOO_SPECIFIC_TESTS = {
    "test_get_backend": 'asserts that get_backend() is "gloo"',
    "test_ddp_logging_data_cpu": 'asserts the logged name, which is "custom" for every plugin',
    "test_monitored_barrier_failure_order": 'asserts "Rank 2"; we report "ranks 2, 3"',
    "test_monitored_barrier_gloo": 'asserts "Rank 1 failed to pass monitoredBarrier"',
    "test_monitored_barrier_gloo_rank_0_timeout": 'asserts "Rank 0 timed out in monitoredBarrier"',
    "test_monitored_barrier_gloo_subgroup": 'asserts "Rank 1 failed to pass monitoredBarrier"',
    "test_monitored_barrier_wait_all_ranks": 'asserts "Ranks 1, 2, 3 failed to pass ..."',
}
#: One test of each kind of call.
QUICK_TESTS = [
    "test_DistributedDataParallelCPU",
    "test_all_gather",
    "test_all_gather_coalesced_with_empty",
    "test_all_gather_object_subgroup",
    "test_all_reduce_coalesced_product",
    "test_all_reduce_sum_async",
    "test_all_reduce_sum_complex",
    "test_batch_isend_irecv_gloo_tags",
    "test_broadcast",
    "test_destroy_group",
    "test_gather",
    "test_get_future",
    "test_new_subgroups_with_group_param",
    "test_reduce_max",
    "test_scatter",
    "test_send_recv_any_source",
    "test_send_recv_with_tag",
    "test_sparse_all_reduce_sum",
]


def write_results(rank, size, names, path):
    """Runs the tests `names`, or all. Those that fail are repeated on Gloo."""
    from conformance_runner import list_tests, run_test

    results = {}
    for name in names or list_tests():
        outcome, traceback = run_test(name, "hetu")
        if outcome == "failed" and run_test(name, "gloo")[0] == "failed":
            outcome = "failed on Gloo too"
        results[name] = outcome, traceback
    with open(path, "w") as file:
        json.dump(results, file)


def run_tests(names, torch_version, directory):
    """Returns each test's outcome. Fails if one that is not specific to Gloo fails."""
    path = directory / "results.json"
    run_job(write_results, 1, names, str(path), torch_version=torch_version, timeout=5 * TIMEOUT)
    results = json.loads(path.read_text())
    failures = [
        f"{name}:\n{traceback}"
        for name, (outcome, traceback) in results.items()
        if outcome == "failed" and name not in GLOO_SPECIFIC_TESTS
    ]
    assert not failures, "\n".join(failures)
    return {name: outcome for name, (outcome, _) in results.items()}


@parametrize_torch_versions
def test_quick_part_passes(torch_version, tmp_path):
    assert run_tests(QUICK_TESTS, torch_version, tmp_path) == dict.fromkeys(QUICK_TESTS, "passed")


@pytest.mark.endurance
@parametrize_torch_versions
def test_whole_suite_passes(torch_version, tmp_path):
    outcomes = run_tests(None, torch_version, tmp_path)
    counts = Counter(outcomes.values())
    print(dict(counts))
    # This failure shows that the ranks did not use Gloo.
    assert outcomes["test_get_backend"] == "failed"
    # The other tests need GPUs, another backend or more ranks.
    assert counts["passed"] >= 100, counts
