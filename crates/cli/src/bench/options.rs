//! The command line of `bench`.

use clap::ValueEnum;
use hetu_control::OpType;
use hetu_core::Result;
use hetu_core::memory::DType;
use hetu_core::reduce::ReduceOp;
use serde::Serialize;

const MIN_FACTOR: f64 = 1.001;
const MAX_SECONDS: f64 = 1e6;

#[derive(clap::Args)]
pub struct Options {
    /// The collectives to benchmark, separated by commas
    #[arg(short, long, value_delimiter = ',', default_value = "all_reduce", ignore_case = true)]
    pub collective: Vec<Collective>,
    /// The minimum size of a rank's larger buffer in bytes, such as 64 or 16K
    #[arg(short, long, default_value = "64", value_parser = parse_byte_size)]
    begin: usize,
    /// The maximum size
    #[arg(short, long, default_value = "64M", value_parser = parse_byte_size)]
    end: usize,
    /// The multiplication factor between sizes
    #[arg(short, long, default_value_t = 2.0)]
    factor: f64,
    /// The element type
    #[arg(short, long, default_value = "f32", value_parser = parse_dtype)]
    pub dtype: DType,
    /// The reduction: sum, prod, max, min or avg
    #[arg(short, long, default_value = "sum", value_parser = parse_reduce_op)]
    pub op: ReduceOp,
    /// The memory of the buffers; with `gpu`, rank r uses GPU r modulo the GPU count
    #[arg(short, long, visible_alias = "device", default_value = "host", ignore_case = true)]
    pub memory: MemoryKind,
    /// The approximate measurement time per size, in seconds
    #[arg(short, long, default_value_t = 0.2)]
    pub seconds: f64,
    /// Print one JSON object per size
    #[arg(long)]
    pub json: bool,
}

impl Options {
    pub fn validate(&self) -> Result<()> {
        let &Self { begin, end, factor, seconds, .. } = self;
        ensure!((1..=end).contains(&begin), "--begin is {begin}; expected 1 to --end ({end})");
        ensure!(factor >= MIN_FACTOR, "--factor is {factor}; expected at least {MIN_FACTOR}");
        ensure!(
            (0.0..=MAX_SECONDS).contains(&seconds),
            "--seconds is {seconds}; expected 0 to {MAX_SECONDS}"
        );
        Ok(())
    }

    /// Returns the sizes in bytes at which to measure `collective`.
    pub fn list_sizes(&self, collective: Collective) -> Vec<usize> {
        let max_count = if collective == Collective::Barrier { 1 } else { usize::MAX };
        std::iter::successors(Some(self.begin as f64), |size| Some(size * self.factor))
            .map(|size| size.round() as usize)
            .take_while(|&size| size <= self.end)
            .take(max_count)
            .collect()
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Collective {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Scatter,
    Gather,
    AllToAll,
    AllToAllUneven,
    SendRecv,
    Barrier,
}

impl Collective {
    /// Returns the operation that has the same buffer layout.
    pub fn to_op_type(self) -> OpType {
        match self {
            Self::AllReduce | Self::Barrier => OpType::AllReduce,
            Self::Reduce => OpType::Reduce,
            Self::Broadcast | Self::SendRecv => OpType::Broadcast,
            Self::AllGather => OpType::AllGather,
            Self::ReduceScatter => OpType::ReduceScatter,
            Self::Scatter => OpType::Scatter,
            Self::Gather => OpType::Gather,
            Self::AllToAll | Self::AllToAllUneven => OpType::AllToAll,
        }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MemoryKind {
    /// Host memory allocated by this library
    Host,
    /// Host memory allocated with malloc
    Foreign,
    /// Device memory
    Gpu,
}

fn parse_byte_size(text: &str) -> Result<usize, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text.trim()).map(|size| size as usize)
}

fn parse_dtype(text: &str) -> Result<DType, String> {
    // No MPI has the 8-bit floats that follow.
    parse_choice(&DType::ALL[..=DType::Bool as usize], text)
}

fn parse_reduce_op(text: &str) -> Result<ReduceOp, String> {
    use ReduceOp::{Avg, Max, Min, Prod, Sum};
    parse_choice(&[Sum, Prod, Max, Min, Avg], text)
}

fn parse_choice<T: Copy + ToString>(choices: &[T], text: &str) -> Result<T, String> {
    let names: Vec<_> = choices.iter().map(T::to_string).collect();
    let index = names.iter().position(|name| name.eq_ignore_ascii_case(text.trim()));
    index.map(|index| choices[index]).ok_or_else(|| format!("expected one of {}", names.join(", ")))
}
