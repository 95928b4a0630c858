"""Trains the transformer of 6a501c9's examples to copy one batch. Takes that example's options."""

import numpy as np
from training import add_example_path, report_result, run_steps

import hetu as ht


def main():
    add_example_path("nlp")
    from hetu_transformer import Transformer
    from hparams import Hparams

    Hparams.parser.add_argument("--step-count", type=int, default=30)
    options = Hparams.parser.parse_args()
    assert options.maxlen1 == options.maxlen2
    source, decoder_input, target, weight = (ht.Variable(f"input{i}") for i in range(4))
    token_losses = Transformer(options).train(source, (decoder_input, target))
    loss = ht.reduce_sum_op(token_losses * weight, [0, 1])
    step = ht.optim.SGDOptimizer(options.lr).minimize(loss)
    executor = ht.Executor([loss, step], ctx=ht.gpu(0), seed=1)

    rng = np.random.default_rng(0)
    lengths = rng.integers(options.maxlen1 // 2, options.maxlen1 + 1, (options.batch_size, 1))
    # Zipf's law gives the model frequencies to learn within a few steps. Token 0 is padding.
    tokens = np.minimum(rng.zipf(1.5, (len(lengths), options.maxlen1)), options.vocab_size - 1)
    tokens *= np.arange(options.maxlen1) < lengths
    is_token = tokens[:, 1:] != 0
    feed = {source: tokens, decoder_input: tokens[:, :-1], target: tokens[:, 1:]}
    feed[weight] = is_token / is_token.sum()
    report_result("rank0", losses=run_steps(executor, feed, options.step_count))


if __name__ == "__main__":
    main()
