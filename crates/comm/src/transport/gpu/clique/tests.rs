//! Checks a clique of several physical GPUs against the test double of NCCL.

use hetu_control::OpType;
use hetu_core::device::MemoryLocation;
use hetu_core::memory::{Buffer, DType};
use hetu_core::reduce::ReduceOp;

use super::*;
use crate::transport::gpu::nccl::test_double::{create_nccl, lock_state};

#[test]
fn supported_collectives_are_one_nccl_group() {
    let take_calls = || std::mem::take(&mut lock_state().calls);
    let (gpus, (nccl, _guard)) = ([Gpu::emulated(3), Gpu::emulated(1)], create_nccl(22809));
    let clique = Arc::new(Clique::with_devices(&gpus, &[vec![0], vec![1]], Some(nccl)).unwrap());
    assert_eq!(take_calls(), ["InitAll([3, 1])"]);

    let allocations = gpus.map(|gpu| Buffer::new(MemoryLocation::Gpu(gpu), 1024).unwrap());
    let caller = CallerStream { stream: Stream::get_default(gpus[0]), rank: None };
    let record_calls = |op_type, dtype: DType, op| {
        let descriptor = OpDescriptor::new(op_type, 4, dtype, op, 1).unwrap();
        let buffers = [0, 1].map(|rank| {
            let [input, output] = descriptor
                .get_block_counts(rank, 2)
                .map(|block_count| block_count * descriptor.block_size());
            [allocations[rank].span().slice(0, input), allocations[rank].span().slice(512, output)]
        });
        clique.run_collective(descriptor, &buffers, &[caller]).unwrap();
        caller.stream.synchronize().unwrap();
        take_calls()
    };
    // `null_buffer_index` selects the buffer that rank 0, which is not the root, passes as null.
    let get_expected_calls = |name: &str, scalar_args: &str, null_buffer_index: Option<usize>| {
        let format_call = |rank: usize| {
            let mut buffers = [0, 512].map(|offset| allocations[rank].span().address() + offset);
            null_buffer_index.filter(|_| rank == 0).inspect(|&index| buffers[index] = 0);
            let ([input, output], stream) = (buffers, clique.devices[rank].stream.raw());
            format!("{name}({input}, {output}, {scalar_args}, NcclComm({rank}), {stream})")
        };
        ["GroupStart()".into(), format_call(0), format_call(1), "GroupEnd()".into()]
    };
    assert_eq!(
        record_calls(OpType::AllReduce, DType::F32, ReduceOp::Sum),
        get_expected_calls("AllReduce", "4, 7, 0", None)
    );
    assert_eq!(
        record_calls(OpType::Reduce, DType::I64, ReduceOp::Max),
        get_expected_calls("Reduce", "4, 4, 2, 1", Some(1))
    );
    assert_eq!(
        record_calls(OpType::ReduceScatter, DType::U8, ReduceOp::Prod),
        get_expected_calls("ReduceScatter", "4, 1, 1", None)
    );
    assert_eq!(
        record_calls(OpType::Broadcast, DType::F16, ReduceOp::Sum),
        get_expected_calls("Broadcast", "8, 1, 1", Some(0))
    );
    assert_eq!(
        record_calls(OpType::AllGather, DType::F64, ReduceOp::Sum),
        get_expected_calls("AllGather", "32, 1", None)
    );

    // The double'shift all-reduce writes nothing, so these values are taken as the sums.
    let sums = allocations[1].span().slice(512, 64);
    sums.write(&[3f64; 8]);
    assert_eq!(
        record_calls(OpType::AllReduce, DType::C128, ReduceOp::Avg),
        get_expected_calls("AllReduce", "8, 8, 0", None)
    );
    assert_eq!(sums.read::<[f64; 8]>(0), [1.5; 8]);

    drop(clique);
    assert!(lock_state().comms.iter().all(|comm| comm.is_freed && !comm.is_aborted));
}

/// Runs `op_type` on 16-bit integers and compares every output. `output_shift` puts each rank's output
/// on the input of the rank that many ranks later; `None` gives it a separate buffer.
fn check_collective(clique: &Arc<Clique>, op_type: OpType, output_shift: Option<usize>) {
    const COUNT: usize = 150;
    let (size, gpu) = (clique.gpus.len(), clique.gpus[0]);
    let descriptor =
        OpDescriptor::new(op_type, COUNT, DType::I16, ReduceOp::Sum, size - 1).unwrap();
    let get_input = |rank: usize, index: usize| (rank * 1000 + index) as i16;
    let allocations: Vec<_> = (0..2 * size)
        .map(|_| Buffer::new(MemoryLocation::Gpu(gpu), size * descriptor.block_size()).unwrap())
        .collect();
    let mut buffers = Vec::new();
    for rank in 0..size {
        let values: Vec<_> = (0..size * COUNT).map(|index| get_input(rank, index)).collect();
        allocations[rank].span().write(&values);
        let output_index = output_shift.map_or(size + rank, |shift| (rank + shift) % size);
        let [input_len, output_len] = descriptor
            .get_block_counts(rank, size)
            .map(|block_count| block_count * descriptor.block_size());
        let output = allocations[output_index].span().slice(0, output_len);
        buffers.push([allocations[rank].span().slice(0, input_len), output]);
    }
    let stream = Stream::get_default(gpu);
    let callers: Vec<_> = (0..size).map(|rank| CallerStream { stream, rank: Some(rank) }).collect();
    clique.run_collective(descriptor, &buffers, &callers).unwrap();
    stream.synchronize().unwrap();
    for (rank, [_, output]) in buffers.into_iter().enumerate() {
        let mut expected = vec![0; output.len() / 2];
        for sender in 0..size {
            let Some((input_index, output_index)) = descriptor.get_route(sender, rank) else {
                continue;
            };
            (0..COUNT).for_each(|i| {
                expected[output_index * COUNT + i] += get_input(sender, input_index * COUNT + i)
            });
        }
        let actual: Vec<i16> = (0..expected.len()).map(|index| output.read(index)).collect();
        assert_eq!(actual, expected, "{op_type} on rank {rank} with {output_shift:?}");
    }
}

#[test]
fn unsupported_collectives_use_nccl_send_and_receive() {
    use OpType::*;
    let layouts = [
        (vec![vec![0], vec![1], vec![2]], false),
        (vec![vec![0], vec![1]], true),
        (vec![vec![0, 2], vec![1, 3, 4]], false),
    ];
    for (ranks_by_device, is_nonblocking) in layouts {
        let (nccl, _guard) = create_nccl(22809);
        lock_state().is_nonblocking = is_nonblocking;
        let gpus: Vec<_> = (0..ranks_by_device.concat().len() as u16).map(Gpu::emulated).collect();
        let clique = Arc::new(Clique::with_devices(&gpus, &ranks_by_device, Some(nccl)).unwrap());
        let mut op_types = vec![AllReduce, Reduce, ReduceScatter, Scatter, Gather, AllToAll];
        if ranks_by_device.len() < gpus.len() {
            op_types.extend([Broadcast, AllGather]);
        }
        for (op_type, output_shift) in op_types
            .iter()
            .flat_map(|&op_type| [None, Some(0), Some(1)].map(|shift| (op_type, shift)))
        {
            check_collective(&clique, op_type, output_shift);
            let mut state = lock_state();
            let used_comms = std::mem::take(&mut state.p2p_comms);
            assert!((0..ranks_by_device.len()).all(|comm| used_comms.contains(&comm)), "{op_type}");
            assert!(state.comms.iter().all(|comm| comm.pending_polls == 0), "{op_type}");
            assert_eq!(state.violations, [""; 0], "{op_type}");
        }
    }
}

#[test]
fn failed_step_returns_its_error() {
    let stream = Stream::get_default(Gpu::emulated(0));
    let descriptor = OpDescriptor::new_non_reducing(OpType::AllReduce, 64, DType::I16).unwrap();
    let allocations = [(); 3].map(|()| Scratch::new(stream, descriptor.block_size()).unwrap());
    let args_by_rank = allocations.each_ref().map(|buffer| CollectiveArgs {
        descriptor,
        input: buffer.span(),
        output: buffer.span(),
        stream: Some(stream),
    });
    let result = lockstep::run_all_ranks(&args_by_rank, &|_| Err(error!(System, "link down")));
    assert_eq!(result.unwrap_err().message, "link down");
}
