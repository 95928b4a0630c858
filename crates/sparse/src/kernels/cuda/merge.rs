//! Sorts or merges entries with the kernels of merge.cu, and reduces them with those of reduce.cu.

use hetu_core::Result;
use hetu_core::device::kernel::LaunchConfig;
use hetu_core::memory::{Scratch, Span};

use super::args::{
    Address, FindSegmentsArgs, MergePairsArgs, MergePass, MergeReduceScalarsArgs, ReduceRowsArgs,
    Reducer, Run, SortTilesArgs,
};
use super::launcher::{KernelLauncher, SORT_BLOCK, TILE_SIZE, get_tile_config};
use crate::entries::{Entries, compute_offsets};
use crate::kernels::interface::MergeOp;

/// The size of a tile's split, and of its status.
const TILE_FIELD_SIZE: usize = size_of::<u64>();
/// The low bits of a tile's status, which hold `TileStatus` flags.
const TILE_STATUS_FLAG_BITS: u32 = 2;

/// A partly merged input: each `merge_width` consecutive runs form one sorted sequence.
struct MergeState {
    /// The keys and their positions, or `None` while the keys are still in the table's runs.
    buffers: Option<[Scratch; 2]>,
    /// The table of runs, or null if the runs are tiles.
    runs: Address,
    run_count: usize,
    merge_width: usize,
    entry_count: usize,
}

impl MergeState {
    /// Returns the addresses of the keys and the positions.
    fn get_addresses(&self) -> [Address; 2] {
        let Some(buffers) = &self.buffers else { return [0; 2] };
        buffers.each_ref().map(|buffer| buffer.span().address())
    }
}

/// A pass whose splits have been computed.
struct PartitionedPass {
    args: MergePass,
    /// The splits of all tiles, followed by their statuses.
    tile_data: Scratch,
}

pub fn sort_entries(launcher: KernelLauncher, entries: Entries, output: Entries) -> Result<usize> {
    let (entry_count, table) = (entries.count, upload_run_table(launcher, &[entries])?);
    let state = MergeState {
        buffers: Some(allocate_merge_buffers(launcher, entry_count)?),
        runs: 0,
        run_count: entry_count.div_ceil(TILE_SIZE),
        merge_width: 1,
        entry_count,
    };
    let (input_keys, [output_keys, output_positions]) =
        (entries.keys.address(), state.get_addresses());
    let args = SortTilesArgs { input_keys, entry_count, output_keys, output_positions };
    launcher.launch_kernel(
        None,
        LaunchConfig { threads: SORT_BLOCK, ..get_tile_config(entry_count) },
        &args,
    )?;
    let reducer = Reducer { runs: table.span().address(), run_count: 1, factor_count: 0 };
    merge_and_reduce(launcher, state, reducer, output)
}

pub fn merge_runs(
    launcher: KernelLauncher,
    runs: &[Entries],
    op: MergeOp,
    output: Entries,
) -> Result<usize> {
    let (run_count, table) = (runs.len(), upload_run_table(launcher, runs)?);
    let (runs, entry_count) = (table.span().address(), output.count);
    let factor_count = if let MergeOp::Prod { factor_count } = op { factor_count } else { 0 };
    let state = MergeState { buffers: None, runs, run_count, merge_width: 1, entry_count };
    merge_and_reduce(launcher, state, Reducer { runs, run_count, factor_count }, output)
}

/// Uploads one [`Run`] for each of `runs`, and the sentinel.
fn upload_run_table(launcher: KernelLauncher, runs: &[Entries]) -> Result<Scratch> {
    let starts = compute_offsets(runs.iter().map(|run| run.count));
    let addresses = runs.iter().map(|run| [run.keys, run.values].map(Span::address));
    let table: Vec<Run> = (starts.into_iter().zip(addresses.chain([[0; 2]])))
        .map(|(start, [keys, values])| Run { start, keys, values })
        .collect();
    launcher.context.upload_slice(&table)
}

/// Allocates the keys and the positions of `entry_count` entries.
fn allocate_merge_buffers(launcher: KernelLauncher, entry_count: usize) -> Result<[Scratch; 2]> {
    let allocate = |size: usize| launcher.context.allocate_scratch(entry_count * size);
    Ok([allocate(launcher.key_layout.key_size)?, allocate(size_of::<u32>())?])
}

fn partition_pass(launcher: KernelLauncher, state: &MergeState) -> Result<PartitionedPass> {
    let MergeState { runs, run_count, merge_width, entry_count, .. } = *state;
    let [keys, positions] = state.get_addresses();
    let tile_count = entry_count.div_ceil(TILE_SIZE);
    let tile_data = launcher.context.allocate_scratch(2 * tile_count * TILE_FIELD_SIZE)?;
    let splits = tile_data.span().address();
    let tile_status = splits + tile_count * TILE_FIELD_SIZE;
    let args = MergePass {
        runs,
        run_count,
        merge_width,
        entry_count,
        keys,
        positions,
        splits,
        tile_status,
    };
    launcher.launch_kernel(None, LaunchConfig::for_items(tile_count), &args)?;
    Ok(PartitionedPass { args, tile_data })
}

fn merge_pairs(
    launcher: KernelLauncher,
    state: &MergeState,
    pass: &PartitionedPass,
) -> Result<MergeState> {
    let buffers = Some(allocate_merge_buffers(launcher, state.entry_count)?);
    let merged = MergeState { buffers, merge_width: 2 * state.merge_width, ..*state };
    let [output_keys, output_positions] = merged.get_addresses();
    let args = MergePairsArgs { pass: pass.args, output_keys, output_positions };
    launcher.launch_kernel(None, get_tile_config(state.entry_count), &args).map(|()| merged)
}

/// Returns the number of output entries, which is the inclusive prefix in the last tile's status.
fn download_output_count(launcher: KernelLauncher, pass: &PartitionedPass) -> Result<usize> {
    let tile_data = pass.tile_data.span();
    let last_status = tile_data.slice(tile_data.len() - TILE_FIELD_SIZE, TILE_FIELD_SIZE);
    Ok(launcher.context.download_vec::<usize>(last_status)?[0] >> TILE_STATUS_FLAG_BITS)
}

/// Runs the remaining merge passes and the reduction. Returns the number of output entries.
fn merge_and_reduce(
    launcher: KernelLauncher,
    mut state: MergeState,
    reducer: Reducer,
    output: Entries,
) -> Result<usize> {
    let mut pass = partition_pass(launcher, &state)?;
    while 2 * state.merge_width < state.run_count {
        state = merge_pairs(launcher, &state, &pass)?;
        pass = partition_pass(launcher, &state)?;
    }
    let (entry_count, width) = (output.count, output.value_layout.width);
    let value_dtype = Some(output.value_layout.value_type.dtype());
    let [output_keys, output_values] = [output.keys, output.values].map(Span::address);
    if width == 1 {
        let args = MergeReduceScalarsArgs { pass: pass.args, reducer, output_keys, output_values };
        launcher.launch_kernel(value_dtype, get_tile_config(entry_count), &args)?;
        return download_output_count(launcher, &pass);
    }

    let sorted = merge_pairs(launcher, &state, &pass)?;
    let starts_buffer = launcher.context.allocate_scratch(entry_count * size_of::<u32>())?;
    let ([keys, positions], segment_starts) =
        (sorted.get_addresses(), starts_buffer.span().address());
    let args = FindSegmentsArgs {
        keys,
        entry_count,
        factor_count: reducer.factor_count,
        tile_status: pass.args.tile_status,
        segment_keys: output_keys,
        segment_starts,
    };
    launcher.launch_kernel(None, get_tile_config(entry_count), &args)?;
    let segment_count = download_output_count(launcher, &pass)?;
    let args = ReduceRowsArgs {
        reducer,
        positions,
        segment_starts,
        entry_count,
        segment_count,
        width,
        output_values,
    };
    launcher.launch_kernel(value_dtype, LaunchConfig::for_items(segment_count * width), &args)?;
    Ok(segment_count)
}
