"""Times the set-up and the first training step of a Hetu model, and prints both in seconds.

`operators.py` runs it in a new process, since PyTorch would have loaded NVIDIA's libraries already.
"""

import sys
import time
from importlib import import_module
from typing import Any

import numpy as np

hetu = import_module("hetu")


def create_resnet_executor() -> tuple[Any, dict[Any, Any]]:
    import_module("training").add_example_path("cnn")
    x, labels = hetu.Variable("x"), hetu.Variable("labels")
    loss, _ = import_module("models").resnet18(x, labels)
    update = hetu.optim.SGDOptimizer(0.01).minimize(loss)
    feed = {x: np.ones((128, 3, 32, 32), np.float32), labels: np.eye(128, 10, dtype=np.float32)}
    return hetu.Executor([loss, update], ctx=hetu.gpu(0), seed=1), feed


def create_bert_executor() -> tuple[Any, dict[Any, Any]]:
    script = import_module("train_bert")
    trainer = script.BertTrainer(script.parse_options(sys.argv[2:]))
    return trainer.executor, trainer.feed


def main() -> None:
    create_executor = {"resnet": create_resnet_executor, "bert": create_bert_executor}[sys.argv[1]]
    # Creating the CUDA context takes the same time with any library.
    hetu.empty((1,), hetu.gpu(0))
    start = time.perf_counter()
    executor, feed = create_executor()
    setup_end = time.perf_counter()
    executor.run(feed_dict=feed)[0].asnumpy()
    print("seconds:", setup_end - start, time.perf_counter() - setup_end)


if __name__ == "__main__":
    main()
