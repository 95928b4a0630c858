//! Mixture of experts. Indices are float32 values.

use hetu_ops::moe::{self, Choice, Regrouping};

use crate::hetu::exports::Export;
use crate::hetu::parameters::*;

pub const EXPORTS: &[Export] = exports! {
    Exit,
    /// Copies token `t` to row `experts[t] * capacity + locations[t]` of `slots`, and zeros the
    /// other rows. A negative expert, or a location from `capacity` on, drops the token.
    DLGpuLayoutTransformTop1 = |
        tokens: Input, experts: Input, locations: Input, slots: Output, capacity: i32,
        stream: Stream
    | {
        let choices = [Choice::new(experts, locations, None)];
        moe::dispatch_tokens(tokens, &choices, capacity, slots, stream)
    },
    /// If both choices select one slot, it receives the token of the second.
    DLGpuLayoutTransformTop2 = |
        tokens: Input, experts1: Input, experts2: Input, locations1: Input, locations2: Input,
        slots: Output, capacity: i32, stream: Stream
    | {
        let choices =
            [Choice::new(experts1, locations1, None), Choice::new(experts2, locations2, None)];
        moe::dispatch_tokens(tokens, &choices, capacity, slots, stream)
    },
    DLGpuLayoutTransformTop1Gradient = |
        dslots: Input, experts: Input, locations: Input, dtokens: Output, capacity: i32,
        stream: Stream
    | {
        let choices = [Choice::new(experts, locations, None)];
        moe::combine_tokens(dslots, &choices, capacity, dtokens, stream)
    },
    /// Sets each token to its slot times its gate, or to zeros if it was dropped.
    DLGpuReverseLayoutTransformTop1 = |
        slots: Input, experts: Input, locations: Input, gates: Input, tokens: Output, capacity: i32,
        stream: Stream
    | {
        let choices = [Choice::new(experts, locations, Some(gates))];
        moe::combine_tokens(slots, &choices, capacity, tokens, stream)
    },
    /// Sums the results of the two choices.
    DLGpuReverseLayoutTransformTop2 = |
        slots: Input, experts1: Input, experts2: Input, locations1: Input, locations2: Input,
        gates1: Input, gates2: Input, tokens: Output, capacity: i32, stream: Stream
    | {
        let first = Choice::new(experts1, locations1, Some(gates1));
        let second = Choice::new(experts2, locations2, Some(gates2));
        moe::combine_tokens(slots, &[first, second], capacity, tokens, stream)
    },
    DLGpuReverseLayoutTransformNoGate = |
        slots: Input, experts: Input, locations: Input, tokens: Output, capacity: i32,
        stream: Stream
    | {
        let choices = [Choice::new(experts, locations, None)];
        moe::combine_tokens(slots, &choices, capacity, tokens, stream)
    },
    DLGpuReverseLayoutTransformTop1GradientData = |
        dtokens: Input, experts: Input, locations: Input, gates: Input, dslots: Output,
        capacity: i32, stream: Stream
    | {
        let choices = [Choice::new(experts, locations, Some(gates))];
        moe::run_combine_backward(dtokens, &choices, capacity, dslots, stream)
    },
    DLGpuReverseLayoutTransformTop2GradientData = |
        dtokens: Input, experts1: Input, experts2: Input, locations1: Input, locations2: Input,
        gates1: Input, gates2: Input, dslots: Output, capacity: i32, stream: Stream
    | {
        let first = Choice::new(experts1, locations1, Some(gates1));
        let second = Choice::new(experts2, locations2, Some(gates2));
        moe::run_combine_backward(dtokens, &[first, second], capacity, dslots, stream)
    },
    DLGpuReverseLayoutTransformNoGateGradient = |
        dtokens: Input, experts: Input, locations: Input, dslots: Output, capacity: i32,
        stream: Stream
    | {
        let choices = [Choice::new(experts, locations, None)];
        moe::run_combine_backward(dtokens, &choices, capacity, dslots, stream)
    },
    DLGpuReverseLayoutTransformTop1GradientGate = |
        dtokens: Input, slots: Input, experts: Input, locations: Input, dgates: Output,
        capacity: i32, stream: Stream
    | {
        let choice = Choice::new(experts, locations, None);
        moe::run_gate_backward([dtokens, slots], choice, capacity, dgates, stream)
    },
    /// Reorders equal blocks of rows from (source GPU, target node, target GPU) to (target node,
    /// target GPU, source GPU). `gpu_count` counts the GPUs of one node.
    DLGpuHA2ALayoutTransform = |
        x: Input, y: Output, node_count: i32, gpu_count: i32, stream: Stream
    | {
        moe::regroup_rows(x, Regrouping::BeforeExchange, [node_count, gpu_count], y, stream)
    },
    /// Reorders equal blocks of rows from (source node, target GPU, source GPU) to (target GPU,
    /// source node, source GPU).
    DLGpuHA2AReverseLayoutTransform = |
        x: Input, y: Output, node_count: i32, gpu_count: i32, stream: Stream
    | {
        moe::regroup_rows(x, Regrouping::AfterExchange, [node_count, gpu_count], y, stream)
    },
    /// Sums each of `group_count` equal ranges of the columns of `gates`.
    DLGpuSamGroupSum = |gates: Input, sums: Output, group_count: i32, stream: Stream| {
        moe::sum_groups(gates, group_count, sums, stream)
    },
    /// `y[t, e] = max(gates[t, e] - gates[t, experts[t]], 0)`, but 0 in the range `groups[t]` of
    /// the `group_count` equal ranges of columns.
    DLGpuSamMax = |
        gates: Input, groups: Input, experts: Input, y: Output, group_count: i32, stream: Stream
    | {
        moe::apply_alignment_hinge([gates, groups, experts], None, group_count, y, stream)
    },
    DLGpuSamMaxGrad = |
        dy: Input, gates: Input, groups: Input, experts: Input, dgates: Output, group_count: i32,
        stream: Stream
    | {
        moe::apply_alignment_hinge([gates, groups, experts], Some(dy), group_count, dgates, stream)
    },
};
