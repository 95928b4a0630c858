"""Pretrains the BERT of 6a501c9's examples on one synthetic batch. The defaults are BERT-base."""

import argparse

import numpy as np
from training import add_example_path, hash_parameters, report_result, run_steps

import hetu as ht

ADAM_EPSILON = 1e-8
L2_COEFFICIENT = 0.01


def parse_options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabulary-size", type=int, default=30522)
    parser.add_argument("--hidden-size", type=int, default=768)
    parser.add_argument("--layer-count", type=int, default=12)
    parser.add_argument("--head-count", type=int, default=12)
    parser.add_argument("--sequence-length", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--step-count", type=int, default=20)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--data-parallel", action="store_true", help="for use under heturun")
    parser.add_argument("--reference-device", help="also train with PyTorch on this device")
    return parser.parse_args(arguments)


def generate_batch(options, seed):
    """Returns token ids, segment ids, the attention mask, token labels and sentence labels."""
    rng = np.random.default_rng(seed)
    shape = options.batch_size, options.sequence_length
    positions = np.arange(shape[1])
    lengths = rng.integers(shape[1] // 2, shape[1] + 1, (shape[0], 1))
    mask = positions < lengths
    tokens = rng.integers(2, options.vocabulary_size, shape) * mask
    is_predicted = mask & (positions % 6 == 1)
    batch = np.where(is_predicted, 1, tokens), positions >= lengths // 2, mask
    batch += np.where(is_predicted, tokens, -1), rng.integers(0, 2, shape[0])
    return [array.astype(np.int64) for array in batch]


class BertTrainer:
    def __init__(self, options):
        add_example_path("nlp/bert")
        from bert_config import BertConfig
        from hetu_bert import BertForPreTraining

        config = BertConfig(
            options.vocabulary_size,
            options.hidden_size,
            options.layer_count,
            options.head_count,
            4 * options.hidden_size,
            "gelu",
            hidden_dropout_prob=options.dropout,
            attention_probs_dropout_prob=options.dropout,
            max_position_embeddings=options.sequence_length,
            batch_size=options.batch_size,
        )
        self.options, self.model = options, BertForPreTraining(config)
        *inputs, label_count = (ht.Variable(f"input{i}", trainable=False) for i in range(6))
        token_losses, sentence_losses = self.model(*inputs)[2:]
        loss = ht.div_op(ht.reduce_sum_op(token_losses, [0, 1]), label_count)
        loss += ht.reduce_mean_op(sentence_losses, [0])
        optimizer = ht.optim.AdamOptimizer(
            options.learning_rate, epsilon=ADAM_EPSILON, l2reg=L2_COEFFICIENT
        )
        placement = {"ctx": ht.gpu(0)}
        if options.data_parallel:
            placement = {"dist_strategy": ht.dist.DataParallel("allreduce")}
        self.executor = ht.Executor([loss, optimizer.minimize(loss)], seed=1, **placement)
        self.parameters, self.rank = optimizer.params, self.executor.rank or 0
        self.batch = generate_batch(options, self.rank)
        self.feed = dict(zip(inputs, self.batch, strict=True))
        self.feed[label_count] = np.array([(self.batch[3] >= 0).sum()])

    def create_reference(self, device):
        """Returns a function that runs a PyTorch step, starting from the current weights."""
        from torch_bert import TorchBert

        self.executor.config.comp_stream.sync()
        arrays = self.executor.config.placeholder_to_arr_map
        weights = {node: arrays[node].asnumpy() for node in self.parameters}
        reference = TorchBert(self.model, weights, self.options, device)
        return reference.create_step(self.batch, eps=ADAM_EPSILON, weight_decay=L2_COEFFICIENT)


def main():
    options = parse_options()
    trainer, result = BertTrainer(options), {}
    if options.reference_device:
        run_step = trainer.create_reference(options.reference_device)
        result["reference_losses"] = [run_step().item() for _ in range(options.step_count)]
    result["losses"] = run_steps(trainer.executor, trainer.feed, options.step_count)
    if options.data_parallel:
        result["digest"] = hash_parameters(trainer.executor, trainer.parameters)
    report_result(f"rank{trainer.rank}", **result)


if __name__ == "__main__":
    main()
