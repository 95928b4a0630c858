//! Reduce, all-reduce and reduce-scatter, as a sample sort.
//!
//! Each rank sorts its entries by key. From samples of those keys, all ranks compute the same
//! *splitters*, which divide the key range into one *partition* per rank. Each rank then merges its
//! partition of every rank's entries, and writes it to the outputs.
//!
//! Ranks that share a GPU are time-sliced and gain no parallelism, so there the root does all work.
//!
//! A *block* is an index into a rank's inputs, and has one result. A reduce-scatter has one block
//! per rank; the other reductions have one block.

use hetu_comm::{RmaAccess, RmaWindow};
use hetu_control::OpType;
use hetu_core::Result;

use super::output::{OutputWriter, Partition};
use super::partition::{KeySample, find_skewed_blocks, get_sample_count, select_splitters};
use super::shuffle::shuffle_partitions;
use crate::args::{SparseArgs, SparseDescriptor, SparseOp};
use crate::entries::{Entries, KeyLayout, OwnedEntries, compute_offsets};
use crate::kernels::MergeOp;
use crate::local_ops::LocalOps;
use crate::matmul::multiply_chain;
use crate::matrix::{Format, Matrix, MatrixMetadata};
use crate::session::Session;

pub fn reduce_matrices(
    session: &Session,
    descriptor: SparseDescriptor,
    args: &SparseArgs,
) -> Result<()> {
    let local_metadata = args.inputs.iter().map(|input| input.metadata).collect();
    let input_metadata: Vec<Vec<_>> = session.all_gather_metadata(Ok(local_metadata))?;
    let result_metadata = (0..args.inputs.len())
        .map(|block| infer_result_metadata(session, descriptor, &input_metadata, block))
        .collect::<Result<_>>()
        .map_err(|error| session.mark_recoverable(error))?;
    let key_layout = KeyLayout::from_metadata(input_metadata.iter().flatten());
    let reduction = Reduction {
        session,
        descriptor,
        args,
        input_metadata,
        result_metadata,
        local_ops: LocalOps::new(session.context, key_layout),
        rank: session.comm.rank(),
        size: session.comm.size(),
    };
    if session.context.stream.is_some() && reduction.try_reduce_on_root()? {
        return Ok(());
    }
    reduction.reduce_on_all_ranks()
}

/// Returns `root` followed by the other ranks, which is the order of a matrix product.
fn list_ranks_root_first(root: usize, size: usize) -> Vec<usize> {
    [root].into_iter().chain((0..size).filter(|&rank| rank != root)).collect()
}

/// Checks that the ranks' inputs at `block` are compatible, and returns the metadata of their
/// reduction. Its `entry_count` is not yet valid.
fn infer_result_metadata(
    session: &Session,
    descriptor: SparseDescriptor,
    input_metadata: &[Vec<MatrixMetadata>],
    block: usize,
) -> Result<MatrixMetadata> {
    let root = descriptor.root;
    let mut result = MatrixMetadata { is_canonical: true, ..input_metadata[root][block] };
    for ranks in list_ranks_root_first(root, input_metadata.len()).windows(2) {
        let (left, right) = (input_metadata[ranks[0]][block], input_metadata[ranks[1]][block]);
        let (is_shape_compatible, constraint) = match descriptor.op {
            SparseOp::Matmul => (left.shape[1] == right.shape[0], "inner dimensions"),
            SparseOp::Sum | SparseOp::Prod => (left.shape == right.shape, "shapes"),
        };
        ensure!(
            is_shape_compatible && left.value_type == right.value_type,
            "the matrices are incompatible in {descriptor}: {} has {left}, and {} has {right}; \
             their dtypes and {constraint} must be equal",
            session.comm.group().format_ranks(&ranks[..1]),
            session.comm.group().format_ranks(&ranks[1..])
        );
        result.shape[1] = right.shape[1];
        result.index_type = result.index_type.max(right.index_type);
    }
    Ok(result)
}

struct Reduction<'a> {
    session: &'a Session<'a>,
    descriptor: SparseDescriptor,
    args: &'a SparseArgs<'a>,
    /// Indexed by rank, then by block.
    input_metadata: Vec<Vec<MatrixMetadata>>,
    /// Indexed by block.
    result_metadata: Vec<MatrixMetadata>,
    local_ops: LocalOps<'a>,
    rank: usize,
    size: usize,
}

impl Reduction<'_> {
    /// Returns false, without any effect, unless the root can map the inputs of all ranks.
    fn try_reduce_on_root(&self) -> Result<bool> {
        let (root, block_count) = (self.descriptor.root, self.result_metadata.len());
        let buffers: Vec<_> = self.args.inputs.iter().flat_map(|input| input.arrays).collect();
        // The root's error is broadcast below, since returning it here would abort the group.
        let root_result = self.session.with_window(&buffers, RmaAccess::Read, |window| {
            let blocks = (0..block_count).map(|block| self.merge_mapped_inputs(window, block));
            Ok((self.rank == root).then(|| blocks.collect::<Result<Vec<_>>>()))
        })?;
        let Some(root_result) = root_result else { return Ok(false) };
        let entry_counts = root_result.as_ref().map(|result| match result {
            Ok(merged) => Ok(merged.iter().map(OwnedEntries::count).collect()),
            Err(error) => Err(error.clone()),
        });
        let entry_counts: Vec<usize> = self.session.broadcast_metadata(root, entry_counts)?;
        let merged = root_result.transpose()?.unwrap_or_default();
        for (block, result) in self.result_metadata.iter().enumerate() {
            let partitions = [Partition::new_full(root, entry_counts[block], result)];
            let entries = merged.get(block).map(OwnedEntries::as_entries);
            self.create_writer(block, &partitions).write_outputs(entries)?;
        }
        Ok(true)
    }

    fn merge_mapped_inputs(
        &self,
        window: &mut RmaWindow,
        block: usize,
    ) -> Result<OwnedEntries<'static>> {
        let map_matrix = |rank: usize| {
            let mut map_array = |index: usize| window.map_buffer(rank, 3 * block + index);
            let arrays = [map_array(0)?, map_array(1)?, map_array(2)?];
            Ok(Matrix { metadata: self.input_metadata[rank][block], arrays })
        };
        let matrices = (0..self.size).map(map_matrix).collect::<Result<Vec<_>>>()?;
        let runs = self.local_ops.canonicalize_matrices(&matrices)?.into_iter().enumerate();
        let runs = runs.map(|(rank, run)| {
            run.map_err(|error| {
                let owner = self.session.comm.group().format_ranks(&[rank]);
                error.add_context(format_args!("on {owner}"))
            })
        });
        let runs = runs.collect::<Result<Vec<_>>>()?;
        self.reduce_runs(&runs.iter().map(OwnedEntries::as_entries).collect::<Vec<_>>())
    }

    fn reduce_on_all_ranks(&self) -> Result<()> {
        let runs = self.local_ops.canonicalize_matrices(&self.args.inputs);
        let runs = runs.and_then(|runs| runs.into_iter().collect::<Result<Vec<_>>>());
        self.session.all_gather_metadata(runs.as_ref().map(drop).map_err(Clone::clone))?;
        let runs = runs?;
        if self.descriptor.op_type == OpType::ReduceScatter {
            self.reduce_scatter_blocks(&runs)
        } else {
            self.reduce_partitioned(0, runs[0].as_entries())
        }
    }

    /// Each rank merges the block that it receives, except that skewed blocks are partitioned.
    fn reduce_scatter_blocks(&self, runs: &[OwnedEntries]) -> Result<()> {
        let count_entries =
            |block: usize| self.input_metadata.iter().map(|inputs| inputs[block].entry_count).sum();
        let skewed = find_skewed_blocks(&(0..self.size).map(count_entries).collect::<Vec<_>>());
        let mut local_runs: Vec<Entries> = runs.iter().map(OwnedEntries::as_entries).collect();
        for &block in &skewed {
            local_runs[block] = local_runs[block].slice(0..0);
        }
        let merged = self.shuffle_and_reduce(&local_runs)?;
        if !skewed.contains(&self.rank) {
            let result = &self.result_metadata[self.rank];
            let partitions = [Partition::new_full(self.rank, merged.count(), result)];
            self.create_writer(self.rank, &partitions).write_local_output(merged.as_entries())?;
        }
        (skewed.into_iter())
            .try_for_each(|block| self.reduce_partitioned(block, runs[block].as_entries()))
    }

    /// Reduces `block` with one partition per rank. `run` is this rank's input.
    fn reduce_partitioned(&self, block: usize, run: Entries) -> Result<()> {
        let (splitters, local_runs) = self.partition_entries(run)?;
        let merged = self.shuffle_and_reduce(&local_runs)?;
        let entry_bounds = compute_offsets(self.session.all_gather_metadata(Ok(merged.count()))?);
        // A major index's offset is written by the partition that contains its least possible key.
        let minor_bits = self.local_ops.key_layout.minor_bits;
        let inner_bounds = splitters.iter().map(|key| key.div_ceil(1 << minor_bits) as usize);
        let offset_count = self.result_metadata[block].get_extents()[0] + 1;
        let major_bounds: Vec<usize> =
            [0].into_iter().chain(inner_bounds).chain([offset_count]).collect();
        let create_partition = |rank: usize| Partition {
            rank,
            entry_range: entry_bounds[rank]..entry_bounds[rank + 1],
            major_range: major_bounds[rank]..major_bounds[rank + 1],
        };
        let partitions: Vec<Partition> = (0..self.size).map(create_partition).collect();
        self.create_writer(block, &partitions).write_outputs(Some(merged.as_entries()))
    }

    /// Returns the splitters, and the part of `run` in each partition. In a matrix product, a
    /// partition has whole rows of the first factor and all entries of the other factors.
    fn partition_entries<'e>(&self, run: Entries<'e>) -> Result<(Vec<u128>, Vec<Entries<'e>>)> {
        let kernels = self.local_ops.get_kernels()?;
        let is_matmul = self.descriptor.op == SparseOp::Matmul;
        let is_replicated = is_matmul && self.list_factor_ranks()[0] != self.rank;
        let keys = if is_replicated || run.count == 0 {
            Vec::new()
        } else {
            kernels.sample_keys(run.keys, get_sample_count(self.size))?
        };
        let sample = KeySample { entry_count: run.count, keys };
        let mut splitters = select_splitters(&self.session.all_gather_metadata(Ok(sample))?);
        if is_matmul {
            let minor_bits = self.local_ops.key_layout.minor_bits;
            splitters.iter_mut().for_each(|key| *key = *key >> minor_bits << minor_bits);
        }
        if is_replicated {
            return Ok((splitters, vec![run; self.size]));
        }
        let inner_bounds = kernels.find_lower_bounds(run.keys, &splitters)?;
        let bounds = [&[0], &inner_bounds[..], &[run.count]].concat();
        Ok((splitters, bounds.windows(2).map(|pair| run.slice(pair[0]..pair[1])).collect()))
    }

    fn shuffle_and_reduce(&self, local_runs: &[Entries]) -> Result<OwnedEntries<'static>> {
        shuffle_partitions(self.session, &self.local_ops, local_runs, |runs| self.reduce_runs(runs))
    }

    /// Reduces one run from each rank.
    fn reduce_runs(&self, runs: &[Entries]) -> Result<OwnedEntries<'static>> {
        match self.descriptor.op {
            SparseOp::Sum => self.local_ops.merge_runs(runs, MergeOp::Sum),
            SparseOp::Prod => {
                self.local_ops.merge_runs(runs, MergeOp::Prod { factor_count: self.size })
            }
            SparseOp::Matmul => {
                let factors: Vec<Entries> =
                    self.list_factor_ranks().into_iter().map(|rank| runs[rank]).collect();
                multiply_chain(&self.local_ops, &factors)
            }
        }
    }

    /// Returns the ranks of a matrix product from left to right. CSC keys are those of the
    /// transpose, which reverses the order.
    fn list_factor_ranks(&self) -> Vec<usize> {
        let mut ranks = list_ranks_root_first(self.descriptor.root, self.size);
        if self.args.format == Format::Csc {
            ranks.reverse();
        }
        ranks
    }

    fn create_writer<'a>(&'a self, block: usize, partitions: &'a [Partition]) -> OutputWriter<'a> {
        let SparseDescriptor { op_type, root, .. } = self.descriptor;
        let entry_count = partitions[partitions.len() - 1].entry_range.end;
        let result = MatrixMetadata { entry_count, ..self.result_metadata[block] };
        OutputWriter {
            session: self.session,
            local_ops: &self.local_ops,
            allocate: &self.args.allocate,
            result: result.promote_index_type(),
            partitions,
            receivers: match op_type {
                OpType::ReduceScatter => block..block + 1,
                OpType::Reduce => root..root + 1,
                _ => 0..self.size,
            },
        }
    }
}
