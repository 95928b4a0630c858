"""Uses each module of the package on two ranks, of which rank 1 then fails. Runs on Python 3.9."""

import os
import sys

import numpy as np
import scipy.sparse

import hetu_runtime

comm = hetu_runtime.distributed.init_process_group()
shared = hetu_runtime.empty((256, 256), np.float32)
shared[:] = 1
comm.all_reduce(shared[:, ::2], shared[:, ::2], "sum")
assert shared[0, :2].tolist() == [2, 1]

arrays = [np.ones(3), np.ones(5)]
comm.all_reduce(arrays, arrays)
with comm.group():
    comm.all_reduce(arrays[0], arrays[0])
assert arrays[0][0] == 4 and arrays[1][0] == 2

total = scipy.sparse.csr_matrix((3, 3))
comm.all_reduce(scipy.sparse.identity(3, format="csr"), total)
assert total.diagonal().tolist() == [2, 2, 2]

os.write(1, b"<finished>\n")
comm.barrier()
if comm.rank == 1:
    sys.exit(3)
comm.barrier()
