//! Writes the merged partitions of a reduction into the receiving ranks' output matrices.

use std::ops::Range;

use hetu_comm::RmaAccess;
use hetu_core::Result;

use crate::args::AllocateFn;
use crate::entries::Entries;
use crate::kernels::OutputSlices;
use crate::local_ops::LocalOps;
use crate::matrix::{Format, MatrixArrays, MatrixMetadata};
use crate::session::Session;

/// The part of a result that one rank computes.
pub struct Partition {
    pub rank: usize,
    pub entry_range: Range<usize>,
    /// The elements of a compressed format's offset array that this rank writes.
    pub major_range: Range<usize>,
}

impl Partition {
    /// Returns the partition that covers a whole result of `entry_count` entries.
    pub fn new_full(rank: usize, entry_count: usize, result: &MatrixMetadata) -> Self {
        Self { rank, entry_range: 0..entry_count, major_range: 0..result.get_extents()[0] + 1 }
    }

    /// Returns this partition's byte range in each array of `result`.
    fn get_byte_ranges(&self, result: &MatrixMetadata) -> [Range<usize>; 3] {
        let [index_size, _, value_size] = result.get_array_dtypes().map(|dtype| dtype.size());
        let scale = |range: &Range<usize>, stride: usize| range.start * stride..range.end * stride;
        let Self { entry_range, major_range, .. } = self;
        let is_compressed = result.format.is_compressed();
        [
            scale(if is_compressed { major_range } else { entry_range }, index_size),
            scale(entry_range, if result.format == Format::Rows { 0 } else { index_size }),
            scale(entry_range, value_size * result.get_entry_width()),
        ]
    }

    fn slice_arrays<'a>(
        &self,
        arrays: MatrixArrays<'a>,
        result: &MatrixMetadata,
    ) -> MatrixArrays<'a> {
        let ranges = self.get_byte_ranges(result);
        std::array::from_fn(|index| arrays[index].slice(ranges[index].start, ranges[index].len()))
    }
}

pub struct OutputWriter<'a> {
    pub session: &'a Session<'a>,
    pub local_ops: &'a LocalOps<'a>,
    pub allocate: &'a AllocateFn,
    pub result: MatrixMetadata,
    pub partitions: &'a [Partition],
    pub receivers: Range<usize>,
}

impl OutputWriter<'_> {
    /// Writes the output of a rank that has the only partition and is the only receiver.
    pub fn write_local_output(&self, merged: Entries) -> Result<()> {
        let output = (self.allocate)(self.result)?;
        self.decode_partition(&self.partitions[0], merged, vec![output.arrays])
    }

    /// Collectively writes all receivers' outputs. A rank that has a partition passes its entries.
    pub fn write_outputs(&self, merged: Option<Entries>) -> Result<()> {
        let rank = self.session.comm.rank();
        let local = self.partitions.iter().find(|partition| partition.rank == rank).zip(merged);
        let output = self.receivers.contains(&rank).then(|| (self.allocate)(self.result));
        let output = output.transpose()?.map(|matrix| matrix.arrays);
        let buffers = output.as_ref().map_or(&[][..], |arrays| arrays);
        let written_in_place = self.session.with_window(buffers, RmaAccess::Write, |window| {
            let Some((partition, merged)) = local else { return Ok(()) };
            let mut outputs = Vec::from_iter(output);
            for peer in self.iter_remote_receivers() {
                let mut map_array = |index| window.map_buffer(peer, index);
                outputs.push([map_array(0)?, map_array(1)?, map_array(2)?]);
            }
            for arrays in &mut outputs {
                *arrays = partition.slice_arrays(*arrays, &self.result);
            }
            self.decode_partition(partition, merged, outputs)
        })?;
        match written_in_place {
            Some(()) => Ok(()),
            None => self.exchange_partitions(local, output),
        }
    }

    /// The fallback without an RMA window: decodes the local partition and sends it.
    fn exchange_partitions(
        &self,
        local: Option<(&Partition, Entries)>,
        output: Option<MatrixArrays>,
    ) -> Result<()> {
        let (rank, result) = (self.session.comm.rank(), &self.result);
        let (staging_major, staging_minor);
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        if let Some((partition, merged)) = local {
            let arrays = match output {
                Some(output) => partition.slice_arrays(output, result),
                None => {
                    let [major_range, minor_range, _] = partition.get_byte_ranges(result);
                    staging_major = self.session.context.allocate_scratch(major_range.len())?;
                    staging_minor = self.session.context.allocate_scratch(minor_range.len())?;
                    [staging_major.span(), staging_minor.span(), merged.values]
                }
            };
            self.decode_partition(partition, merged, vec![arrays])?;
            for peer in self.iter_remote_receivers() {
                sends.extend(arrays.map(|array| (peer, array)));
            }
        }
        if let Some(output) = output {
            for partition in self.partitions.iter().filter(|partition| partition.rank != rank) {
                let arrays = partition.slice_arrays(output, result);
                receives.extend(arrays.map(|array| (partition.rank, array)));
            }
        }
        self.session.exchange_arrays(&sends, &receives)
    }

    fn iter_remote_receivers(&self) -> impl Iterator<Item = usize> {
        self.receivers.clone().filter(|&peer| peer != self.session.comm.rank())
    }

    fn decode_partition(
        &self,
        partition: &Partition,
        merged: Entries,
        arrays: Vec<MatrixArrays>,
    ) -> Result<()> {
        let outputs = OutputSlices {
            first_major_index: partition.major_range.start,
            first_entry: partition.entry_range.start,
            arrays,
        };
        self.local_ops.get_kernels()?.decode_entries(merged, &self.result, &outputs)
    }
}
