"""Fine-tunes distilgpt2 with Hugging Face's Trainer. The first run downloads the model."""

import pytest

from support.job import run_job
from support.process import TIMEOUT

MODEL_NAME = "distilbert/distilgpt2"
STEP_COUNT = 4


def fine_tune(backend, rank, size, directory):
    """Returns the loss of each step, and a parameter after the last one."""
    import torch.distributed as dist
    import transformers
    from torch.nn.parallel import DistributedDataParallel

    dist.init_process_group(backend, f"file://{directory}/{backend}", rank=rank, world_size=size)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)
    texts = [
        f"Rank {index} sends {index + 2} gradients to rank {index + 1}." for index in range(16)
    ]
    arguments = transformers.TrainingArguments(
        f"{directory}/output",
        use_cpu=True,
        max_steps=STEP_COUNT,
        per_device_train_batch_size=2,
        # Unlike Adam, SGD is sensitive to the scale of the gradients.
        optim="sgd",
        learning_rate=1e-3,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME),
        arguments,
        train_dataset=[{"input_ids": ids, "labels": ids} for ids in tokenizer(texts).input_ids],
    )
    trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel)
    assert dist.get_backend(trainer.model_wrapped.process_group) == backend
    dist.destroy_process_group()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, trainer.model.transformer.wpe.weight


def compare_with_gloo(rank, size, directory):
    import torch

    expected_losses, expected_weight = fine_tune("gloo", rank, size, directory)
    losses, weight = fine_tune("hetu", rank, size, directory)
    assert len(losses) == STEP_COUNT and losses[-1] < losses[0], losses
    # The sum of two ranks' values does not depend on their order, so the runs are identical.
    assert losses == expected_losses, (losses, expected_losses)
    assert torch.equal(weight, expected_weight)


@pytest.mark.endurance
def test_trainer_has_the_same_losses_as_on_gloo(tmp_path):
    run_job(compare_with_gloo, 2, str(tmp_path), torch_version="newest", timeout=3 * TIMEOUT)
