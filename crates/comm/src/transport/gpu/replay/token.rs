//! Tokens, with which ranks on different devices verify that they replay the same captured call.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use hetu_control::define_custom_op;
use hetu_core::Result;
use hetu_core::device::Stream;
use hetu_core::device::flags::FlagOp;
use hetu_core::device::kernel::{KernelSource, LaunchConfig};
use hetu_core::memory::{Scratch, Span};

use super::flags::DeviceFlags;

static KERNELS: KernelSource =
    KernelSource::new("check_tokens.cu", include_str!("check_tokens.cu"));
const KERNEL_ENTRY: &str = "check_tokens";

const TOKEN_BYTES: usize = size_of::<u32>();
/// Makes a token unlikely in the data of an uncaptured call that is received instead.
const TOKEN_BASE: u32 = 0xa5c3_9e17;

define_custom_op!(
    /// Precedes a captured collective in the log of calls, so that an uncaptured one mismatches.
    pub CAPTURED_COLLECTIVE,
    tag = 16,
    label = "a collective under CUDA graph capture",
);
define_custom_op!(
    /// As [`CAPTURED_COLLECTIVE`], for a send or a receive.
    pub CAPTURED_MESSAGE,
    tag = 17,
    label = "a message under CUDA graph capture",
);

/// Mirrors the struct in check_tokens.cu.
#[repr(C)]
struct CheckArgs {
    tokens: usize,
    gate: usize,
    mismatched_rank: usize,
    token_count: u32,
    expected_token: u32,
    first_rank: u32,
}

/// Device memory for the tokens of consecutive ranks.
pub struct Tokens {
    buffer: Scratch,
    value: u32,
    first_rank: usize,
    stream: Stream,
}

impl Tokens {
    /// `number` is equal on the ranks of one captured call, and differs between calls.
    pub fn new(stream: Stream, number: u32, ranks: std::ops::Range<usize>) -> Result<Self> {
        let buffer = Scratch::new(stream, ranks.len() * TOKEN_BYTES)?;
        Ok(Self { buffer, value: TOKEN_BASE.wrapping_add(number), first_rank: ranks.start, stream })
    }

    pub fn span(&self) -> Span<'_> {
        self.buffer.span()
    }

    /// Queues the store of the token of `rank`, and returns its memory.
    pub fn queue_store(&self, rank: usize) -> Result<Span<'_>> {
        let token = self.span().slice((rank - self.first_rank) * TOKEN_BYTES, TOKEN_BYTES);
        let store = FlagOp::Store { address: token.address(), value: self.value };
        // SAFETY: the graph owns the aligned scratch memory.
        unsafe { self.stream.queue_flag_ops([store]) }.map(|()| token)
    }

    /// Queues the comparison of all tokens. A wrong one blocks the gate of `flags`.
    ///
    /// # Safety
    /// `flags` stay allocated as long as the graph.
    pub unsafe fn queue_check(&self, flags: DeviceFlags) -> Result<()> {
        let args = CheckArgs {
            tokens: self.span().address(),
            gate: flags.get_gate_address(),
            mismatched_rank: flags.get_mismatch_address(),
            token_count: (self.span().len() / TOKEN_BYTES) as u32,
            expected_token: self.value,
            first_rank: self.first_rank as u32,
        };
        if self.stream.gpu().cuda_device().is_none() {
            return self.stream.queue_host_task(move || {
                // SAFETY: the graph keeps the tokens and the flags, which are host memory.
                unsafe { check_on_host(&args) };
                Ok(())
            });
        }
        let config = LaunchConfig { blocks: [1; 3], threads: [1; 3], shared_bytes: 0 };
        // SAFETY: `CheckArgs` mirrors the kernel's struct, and the graph keeps all three buffers.
        unsafe { KERNELS.launch(KERNEL_ENTRY, self.stream, config, &args) }
    }
}

/// # Safety
/// The addresses in `args` are those of live, aligned words in host memory.
unsafe fn check_on_host(args: &CheckArgs) {
    // SAFETY: each address is that of a live, aligned word.
    let get_word = |address: usize| unsafe { AtomicU32::from_ptr(address as _) };
    for index in 0..args.token_count {
        let token = get_word(args.tokens + index as usize * TOKEN_BYTES).swap(0, SeqCst);
        if token != args.expected_token {
            get_word(args.gate).store(0, SeqCst);
            get_word(args.mismatched_rank).store(args.first_rank + index + 1, SeqCst);
        }
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn kernels_compile() {
    KERNELS.assert_compiles([KERNEL_ENTRY]);
}
