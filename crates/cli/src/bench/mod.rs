//! `bench`: a size sweep like that of nccl-tests, for this library and for MPI in the same run.
//!
//! Before every call each rank rewrites its input, so that it is not in a peer's cache, and enters
//! a barrier. A call's time is that of the slowest rank; a size's is the median over calls.

mod buffers;
mod hetu;
mod mpi;
mod options;
mod report;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use hetu_core::Result;
use hetu_core::os::limits;
use hetu_core::reduce::ReduceOp;

use buffers::{Buffers, RankInfo};
use hetu::HetuBackend;
use mpi::{MpiBackend, MpiGuard};
pub use options::Options;
use options::{Collective, MemoryKind};
use report::ResultRow;

/// The backends alternate for this many rounds, so that varying system load affects both.
const ROUND_COUNT: u32 = 5;

pub fn run_benchmarks(options: &Options) -> Result<ExitCode> {
    options.validate()?;
    let is_host = options.memory != MemoryKind::Gpu;
    let _mpi_guard = is_host.then(MpiGuard::initialize_if_launched).transpose()?;
    let hetu = HetuBackend::new(options.memory)?;
    let RankInfo { rank, size: rank_count, .. } = hetu.rank_info;
    // The scheduler may leave two ranks on one CPU for a second while other CPUs are idle.
    if rank_count <= limits::list_allowed_cpus().count() {
        limits::bind_to_cpu(rank);
    }
    let mpi = is_host.then(|| MpiBackend::new(options.dtype, options.op)).flatten();
    let mut cases = Vec::new();
    for &collective in &options.collective {
        let sizes = options.list_sizes(collective).into_iter().enumerate();
        cases.extend(sizes.map(|(index, size)| (collective, size, index == 0)));
    }
    let (shows_progress, mut error_count) = (rank == 0 && std::io::stderr().is_terminal(), 0);
    for (index, &(collective, size, is_first_size)) in cases.iter().enumerate() {
        if shows_progress {
            eprint!("timing {size} bytes ({} of {})", index + 1, cases.len());
        }
        let row = measure_size(&hetu, mpi.as_ref(), options, collective, size);
        if shows_progress {
            eprint!("\r\x1b[K");
        }
        let row = row?;
        error_count += row.error_count;
        match (rank, options.json) {
            (0, true) => row.print_json(),
            (0, false) => row.print_text(is_first_size),
            _ => {}
        }
    }
    Ok(if error_count == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn measure_size(
    hetu: &HetuBackend,
    mpi: Option<&MpiBackend>,
    options: &Options,
    collective: Collective,
    size: usize,
) -> Result<ResultRow> {
    let allocate_buffers = |memory| Buffers::new(hetu.rank_info, options, collective, size, memory);
    let hetu_buffers = allocate_buffers(options.memory)?;
    // MPI is measured on malloc's memory, as its users would call it.
    let mpi_buffers = mpi.map(|_| allocate_buffers(MemoryKind::Foreign)).transpose()?;
    let (mut hetu_times, mut mpi_times, mut error_count) = (Vec::new(), Vec::new(), 0);
    let duration = Duration::from_secs_f64(options.seconds) / ROUND_COUNT / 2;
    for _ in 0..ROUND_COUNT {
        let call = hetu.prepare_call(&hetu_buffers);
        hetu_times.extend(time_calls(hetu, &hetu_buffers, duration, call)?);
        error_count += hetu_buffers.count_errors()?;
        if let Some((mpi, buffers)) = mpi.zip(mpi_buffers.as_ref()) {
            mpi_times.extend(time_calls(hetu, buffers, duration, mpi.prepare_call(buffers))?);
            error_count += buffers.count_errors()?;
        }
    }
    let mut total_errors = [error_count as f64];
    hetu.all_reduce_values(&mut total_errors, ReduceOp::Sum)?;
    let time_us = compute_median(hetu_times).unwrap_or(f64::NAN);
    let mpi_result = mpi.map(|mpi| mpi.name.clone()).zip(compute_median(mpi_times));
    Ok(ResultRow::new(options, &hetu_buffers, time_us, mpi_result, total_errors[0] as usize))
}

/// Repeats `call` for about `duration`. Returns each call's maximum time over ranks, in µs.
fn time_calls(
    hetu: &HetuBackend,
    buffers: &Buffers,
    duration: Duration,
    mut call: impl FnMut() -> Result<()>,
) -> Result<Vec<f64>> {
    let mut run_iteration = || {
        buffers.reset_input()?;
        hetu.run_barrier()?;
        let start = Instant::now();
        call()?;
        Ok(start.elapsed().as_secs_f64() * 1e6)
    };
    buffers.poison_output()?;
    // One iteration warms up, and a second calibrates the iteration count.
    run_iteration()?;
    let start = Instant::now();
    run_iteration()?;
    let mut iteration_seconds = [start.elapsed().as_secs_f64()];
    hetu.all_reduce_values(&mut iteration_seconds, ReduceOp::Max)?;
    let iteration_count = ((duration.as_secs_f64() / iteration_seconds[0]) as usize).clamp(2, 2000);
    let mut times = (0..iteration_count).map(|_| run_iteration()).collect::<Result<Vec<f64>>>()?;
    hetu.all_reduce_values(&mut times, ReduceOp::Max)?;
    Ok(times)
}

fn compute_median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
