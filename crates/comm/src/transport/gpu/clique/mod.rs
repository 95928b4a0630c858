//! Collectives among several GPUs that one process drives with one call, as in Caffe2.

mod lockstep;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};

use hetu_control::{CollectiveArgs, Direction, OpDescriptor, P2pOp};
use hetu_core::Result;
use hetu_core::device::{Event, Gpu, OwnedStream, Stream};
use hetu_core::memory::{Scratch, Span, copy_span};
use hetu_core::os::lock;
use hetu_core::reduce::MAX_KERNEL_BUFFERS;

use super::cuda_ipc::fused;
use super::nccl::{self, Nccl, NcclComm, average};
use super::topology::{invert_partition, is_nccl_selected_for_shared_gpu};
use crate::topology::partition_ranks;

pub struct Clique {
    /// Indexed by rank.
    gpus: Vec<Gpu>,
    /// Each rank's index in `devices`, which is also its NCCL rank.
    device_indices: Vec<usize>,
    /// One for each physical device, or for each rank if `HETU_SHARED_GPU=nccl`.
    devices: Vec<DeviceStream>,
    /// A communicator for each of `devices`, if there are several.
    nccl: Option<(&'static Nccl, Vec<NcclComm>)>,
}

/// The high-priority stream that runs the work of one device's ranks.
struct DeviceStream {
    stream: OwnedStream,
    /// Recorded after each collective.
    completion_event: Event,
}

impl DeviceStream {
    fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self { stream: OwnedStream::create_auxiliary(gpu)?, completion_event: Event::new(gpu)? })
    }
}

/// A collective starts after the work on `stream`, and later work on `stream` waits for it.
#[derive(Clone, Copy)]
pub struct CallerStream {
    pub stream: Stream,
    /// The only rank whose buffers `stream` accesses, or `None` for all ranks.
    pub rank: Option<usize>,
}

static CACHE: Mutex<Vec<Arc<Clique>>> = Mutex::new(Vec::new());
/// NCCL can deadlock if two devices see two collectives in different orders.
static LAUNCH_LOCK: Mutex<()> = Mutex::new(());

impl Clique {
    pub fn new(gpus: &[Gpu]) -> Result<Self> {
        let size = gpus.len();
        ensure!(
            (1..=MAX_KERNEL_BUFFERS).contains(&size),
            "device count {size} is not valid; expected 1 to {MAX_KERNEL_BUFFERS}"
        );
        let is_real = gpus[0].cuda_device().is_some();
        if let Some(other_gpu) = gpus.iter().find(|gpu| gpu.cuda_device().is_some() != is_real) {
            return Err(error!(
                Invalid,
                "real and emulated GPUs cannot be in one call, but {} and {other_gpu} are one of each",
                gpus[0]
            ));
        }
        let ranks_by_device = partition_ranks(size, |rank| gpus[rank].cuda_device());
        if is_nccl_selected_for_shared_gpu()? && is_real && ranks_by_device.len() < size {
            let nccl = Nccl::get()?;
            nccl::enable_multi_rank(nccl)?;
            return Self::with_devices(gpus, &partition_ranks(size, |rank| rank), Some(nccl))
                .map_err(nccl::add_multi_rank_hint);
        }
        let nccl = (ranks_by_device.len() > 1).then(Nccl::get).transpose()?;
        Self::with_devices(gpus, &ranks_by_device, nccl)
    }

    fn with_devices(
        gpus: &[Gpu],
        ranks_by_device: &[Vec<usize>],
        nccl: Option<&'static Nccl>,
    ) -> Result<Self> {
        let device_indices = invert_partition(ranks_by_device);
        let device_gpus = ranks_by_device.iter().map(|ranks| gpus[ranks[0]]);
        let devices = device_gpus.clone().map(DeviceStream::new).collect::<Result<_>>()?;
        let ordinals =
            device_gpus.map(|gpu| gpu.cuda_device().map_or(gpu.index(), |device| device.ordinal()));
        let nccl = match nccl {
            Some(nccl) => Some((nccl, nccl.init_all(gpus[0], ordinals.collect())?)),
            None => None,
        };
        Ok(Self { gpus: gpus.to_vec(), device_indices, devices, nccl })
    }

    /// Returns the cached clique of `gpus` in this order, and creates it on first use.
    pub fn get_or_create(gpus: &[Gpu]) -> Result<Arc<Self>> {
        let mut cache = lock(&CACHE);
        if let Some(clique) = cache.iter().find(|clique| clique.gpus == gpus) {
            return Ok(clique.clone());
        }
        let clique = Arc::new(Self::new(gpus)?);
        cache.push(clique.clone());
        Ok(clique)
    }

    pub fn clear_cache() {
        if Gpu::is_any_initialized() {
            drop(std::mem::take(&mut *lock(&CACHE)));
        }
    }

    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// Queues a collective. `buffers` holds the input and the output of each rank.
    pub fn run_collective(
        self: &Arc<Self>,
        descriptor: OpDescriptor,
        buffers: &[[Span; 2]],
        callers: &[CallerStream],
    ) -> Result<()> {
        let get_capture = |caller: &CallerStream| caller.stream.get_capture().transpose();
        let captures: Vec<_> = callers.iter().filter_map(get_capture).collect::<Result<_>>()?;
        if captures.is_empty() {
            return self.run_on_streams(&self.devices, descriptor, buffers, callers);
        }
        ensure!(
            captures.len() == callers.len(),
            "{} of the {} streams are in a CUDA graph capture; it must be all or none",
            captures.len(),
            callers.len()
        );
        // The graphs use the NCCL communicators.
        captures.iter().for_each(|capture| capture.retain(self.clone()));
        // The shared streams would stay in the capture, and so capture other threads' calls.
        let devices = self.devices.iter().map(|device| DeviceStream::new(device.stream.gpu()));
        self.run_on_streams(&devices.collect::<Result<Vec<_>>>()?, descriptor, buffers, callers)
    }

    /// `devices` corresponds to `self.devices`.
    fn run_on_streams(
        &self,
        devices: &[DeviceStream],
        descriptor: OpDescriptor,
        buffers: &[[Span; 2]],
        callers: &[CallerStream],
    ) -> Result<()> {
        let mut args_by_rank = self.validate_buffers(devices, descriptor, buffers)?;
        let size = args_by_rank.len();
        let is_overwritten_by_peer: Vec<bool> = (0..size)
            .map(|rank| {
                let mut peers = (0..size).filter(|&peer| peer != rank);
                peers.any(|peer| args_by_rank[peer].output.overlaps(args_by_rank[rank].input))
            })
            .collect();
        let has_shared_buffers = is_overwritten_by_peer.contains(&true);
        let get_devices = |caller: &CallerStream| match caller.rank {
            Some(rank) if !has_shared_buffers => {
                std::slice::from_ref(&devices[self.device_indices[rank]])
            }
            _ => devices,
        };
        let _launch_guard = lock(&LAUNCH_LOCK);
        for caller in callers {
            let start_event = Event::record_new(caller.stream)?;
            for device in get_devices(caller) {
                start_event.queue_wait(*device.stream)?;
            }
        }
        // A rank may work in place; with any other overlap, its input is read from a copy.
        let mut input_copies = Vec::new();
        for (rank, args) in args_by_rank.iter().enumerate() {
            if args.overwrites_input(rank) || is_overwritten_by_peer[rank] {
                input_copies.push((rank, Scratch::from_copy(args.input, args.stream)?));
            }
        }
        for (rank, input_copy) in &input_copies {
            args_by_rank[*rank].input = input_copy.span();
        }
        if has_shared_buffers {
            Self::join_device_streams(devices)?;
        }
        let is_empty = descriptor.block_size() == 0;
        let result = if is_empty { Ok(()) } else { self.launch_collective(&args_by_rank) };
        // After an error too, the callers' streams wait for the steps that were queued.
        for device in devices {
            device.completion_event.record(*device.stream)?;
        }
        for caller in callers {
            for device in get_devices(caller) {
                device.completion_event.queue_wait(caller.stream)?;
            }
        }
        result
    }

    /// Returns the validated arguments of each rank, on the stream of its device.
    fn validate_buffers<'a>(
        &self,
        devices: &[DeviceStream],
        descriptor: OpDescriptor,
        buffers: &[[Span<'a>; 2]],
    ) -> Result<Vec<CollectiveArgs<'a>>> {
        let size = self.gpus.len();
        ensure!(
            buffers.len() == size,
            "buffer count {} is not valid; expected {size}, one for each device",
            buffers.len()
        );
        let args_by_rank = buffers.iter().enumerate().map(|(rank, &[input, output])| {
            let stream = Some(*devices[self.device_indices[rank]].stream);
            let args = CollectiveArgs { descriptor, input, output, stream }.validate(rank, size);
            args.map_err(|cause| cause.add_context(format_args!("element {rank}")))
        });
        args_by_rank.collect()
    }

    /// Makes every device's stream wait for the work now queued on all the others.
    fn join_device_streams(devices: &[DeviceStream]) -> Result<()> {
        let first_stream = *devices[0].stream;
        let mut other_streams = devices[1..].iter().map(|device| *device.stream);
        other_streams.clone().try_for_each(|stream| first_stream.wait_stream(stream))?;
        other_streams.try_for_each(|stream| stream.wait_stream(first_stream))
    }

    fn launch_collective(&self, args_by_rank: &[CollectiveArgs]) -> Result<()> {
        let (descriptor, size) = (args_by_rank[0].descriptor, args_by_rank.len());
        let Some((nccl, comms)) = &self.nccl else {
            let buffers: Vec<_> =
                args_by_rank.iter().map(|args| [args.input, args.output]).collect();
            let stream = args_by_rank[0].stream.expect("each rank has its device's stream");
            return fused::queue_collective(descriptor, &buffers, stream);
        };
        let _context = nccl::enter_context(self.gpus[0])?;
        if comms.len() < size || !nccl::is_supported(descriptor) {
            return lockstep::run_all_ranks(args_by_rank, &|ops_by_rank| {
                self.launch_step(nccl, comms, ops_by_rank)
            });
        }
        args_by_rank.iter().try_for_each(average::load_kernel)?;
        let mut calls = comms.iter().zip(args_by_rank);
        // SAFETY: `comms` live as long as `self`, `LAUNCH_LOCK` is held, and the arguments have
        // been validated.
        unsafe {
            nccl.run_group(|| {
                calls.try_for_each(|(&comm, args)| nccl.queue_collective(comm, args))
            })?;
            nccl.wait_until_ready(comms, || Ok(()))?;
        }
        args_by_rank.iter().try_for_each(|args| average::divide_output(args, size))
    }

    /// Queues all ranks' operations: as copies within a device, and as one NCCL group between them.
    fn launch_step(
        &self,
        nccl: &Nccl,
        comms: &[NcclComm],
        ops_by_rank: &[Vec<P2pOp>],
    ) -> Result<()> {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for (rank, ops) in ops_by_rank.iter().enumerate() {
            for op in ops {
                match op.direction {
                    Direction::Send => sends.push(((rank, op.peer), op)),
                    Direction::Receive => receives.push(((op.peer, rank), op)),
                }
            }
        }
        // NCCL matches operations in order, and one NCCL rank may serve several ranks.
        sends.sort_by_key(|&(sender_and_receiver, _)| sender_and_receiver);
        receives.sort_by_key(|&(sender_and_receiver, _)| sender_and_receiver);
        let mut nccl_ops = Vec::new();
        for (((sender, receiver), send), (_, receive)) in sends.into_iter().zip(receives) {
            let (source, target) = (self.device_indices[sender], self.device_indices[receiver]);
            if source == target {
                copy_span(send.buffer, receive.buffer, receive.stream)?;
            } else {
                nccl_ops.extend([(comms[source], target, send), (comms[target], source, receive)]);
            }
        }
        let mut nccl_ops = nccl_ops.into_iter();
        // SAFETY: `comms` live as long as `self`, and `LAUNCH_LOCK` is held.
        unsafe {
            nccl.run_group(|| {
                nccl_ops.try_for_each(|(comm, nccl_peer, op)| nccl.queue_p2p(comm, nccl_peer, op))
            })?;
            nccl.wait_until_ready(comms, || Ok(()))
        }
    }
}

impl Drop for Clique {
    fn drop(&mut self) {
        let Some((nccl, comms)) = self.nccl.as_ref().filter(|_| Gpu::is_any_initialized()) else {
            return;
        };
        let has_failed =
            self.devices.iter().any(|device| device.completion_event.synchronize().is_err());
        let _context = nccl::enter_context(self.gpus[0]);
        for &comm in comms {
            // SAFETY: `self` owns the handle and is being dropped, so this is its last use.
            unsafe { if has_failed { nccl.abort_comm(comm) } else { nccl.destroy_comm(comm) } }
        }
    }
}
