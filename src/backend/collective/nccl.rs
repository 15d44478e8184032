//! NCCL, for tensors on CUDA. MPI introduces the ranks to each other, and carries all else.
//!
//! NCCL works on a stream of its own, beside candle's kernels. Events order the two, and the host waits for neither.

use std::cell::OnceCell;
use std::ffi::c_char;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::result::stream::{self, StreamKind};
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaSlice, CudaStream};
use candle_core::cuda::cudarc::nccl::result::NcclError;
use candle_core::cuda::cudarc::nccl::{Comm, Id, ReduceOp};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, Device, Error, Result, Tensor, bail};

use super::engine::{Engine, Pending, Place};
use super::mpi::Mpi;
use crate::tensor::{StorageMut, with_storages_mut};

pub struct Nccl {
    mpi: Mpi,
    /// Made for the first tensor on CUDA, which all ranks meet in the same call. Dropping it waits for the other
    /// ranks to drop theirs, so a rank that has failed would hang.
    communicator: OnceCell<ManuallyDrop<Comm>>,
}

/// A tensor that NCCL is working on. Once this is dropped, candle's stream waits for that work, so the tensor may be
/// read or freed there.
struct InFlight {
    tensor: Tensor,
    candle_stream: Arc<CudaStream>,
    done: CudaEvent,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        // cudarc's next call reports it.
        self.candle_stream.context().record_err(self.candle_stream.wait(&self.done));
    }
}

fn failed(error: NcclError) -> Error {
    Error::msg(format!("parallel: NCCL failed with {:?}; NCCL_DEBUG=WARN makes it say why", error.0))
}

impl Nccl {
    pub fn beside(mpi: Mpi) -> Self {
        Self { mpi, communicator: OnceCell::new() }
    }

    fn communicator(&self, device: &CudaDevice) -> Result<&Comm> {
        let communicator = match self.communicator.get() {
            Some(known) => known,
            None => {
                let new = self.connect(device)?;
                self.communicator.get_or_init(|| ManuallyDrop::new(new))
            }
        };
        let ordinal = device.cuda_stream().context().ordinal();
        if ordinal != communicator.ordinal() {
            bail!("parallel: a rank has one GPU, but this has tensors on {} and {ordinal}", communicator.ordinal())
        }
        Ok(communicator)
    }

    fn connect(&self, device: &CudaDevice) -> Result<Comm> {
        let Place { rank, size, .. } = self.place();
        let context = device.cuda_stream().context().clone();
        // NCCL takes the thread's current GPU.
        context.bind_to_thread().w()?;

        let mut id = Vec::new();
        if rank == 0 {
            id.extend_from_slice(bytemuck::cast_slice::<c_char, u8>(Id::new().map_err(failed)?.internal()));
        }
        let id = Id::uninit(bytemuck::pod_read_unaligned(&self.mpi.bytes_from(0, id)?));

        // If cudarc made the stream, it would from then on record events for every buffer of every launch.
        let stream = stream::create(StreamKind::NonBlocking).w()?;
        // SAFETY: the stream was just made in this context, and is never destroyed.
        let stream = unsafe { context.wrap_borrowed_stream(stream) };
        let advice = "each rank needs a GPU of its own; with the `cuda` and `mpi` features they can share one";
        Comm::from_rank(stream, rank, size, id).map_err(|error| failed(error).context(advice))
    }

    /// Queues `collective` on the storage of `tensor`, behind all that candle has queued.
    fn launch(
        &self,
        tensor: Tensor,
        device: &CudaDevice,
        collective: impl Fn(&Comm, &mut CudaStorageSlice) -> Result<()>,
    ) -> Result<InFlight> {
        let communicator = self.communicator(device)?;
        let candle_stream = device.cuda_stream();
        communicator.stream().join(&candle_stream).w()?;
        with_storages_mut(&[&tensor], Vec::new(), &|storages| match storages {
            [StorageMut::Cuda(storage)] => collective(communicator, &mut storage.slice),
            _ => bail!("parallel: the tensor is not on CUDA"),
        })?;
        let done = communicator.stream().record_event(None).w()?;
        Ok(InFlight { tensor, candle_stream, done })
    }
}

/// NCCL has no type for some of candle's dtypes, so all go as bytes.
fn broadcast_run<T>(communicator: &Comm, slice: &mut CudaSlice<T>, start: usize, count: usize) -> Result<()> {
    let mut run = slice.slice_mut(start..start + count);
    // SAFETY: any element is as many bytes as its size.
    let Some(mut bytes) = (unsafe { run.transmute_mut::<u8>(count * size_of::<T>()) }) else {
        bail!("parallel: the tensor's shape reaches past its stored elements")
    };
    communicator.broadcast_in_place(&mut bytes, 0).map(drop).map_err(failed)
}

impl Engine for Nccl {
    fn place(&self) -> Place {
        self.mpi.place()
    }

    fn gather(&self, words: Vec<u64>) -> Result<Vec<u64>> {
        self.mpi.gather(words)
    }

    fn maximum(&self, words: Vec<u64>) -> Result<Vec<u64>> {
        self.mpi.maximum(words)
    }

    fn bytes_from(&self, rank: usize, bytes: Vec<u8>) -> Result<Vec<u8>> {
        self.mpi.bytes_from(rank, bytes)
    }

    fn broadcast(&self, tensor: &Tensor) -> Result<()> {
        let count = tensor.elem_count();
        let device = match tensor.device() {
            Device::Cuda(device) if tensor.is_contiguous() && count > 0 => device,
            _ => return self.mpi.broadcast(tensor),
        };
        let start = tensor.layout().start_offset();
        let in_flight = self.launch(tensor.clone(), device, |communicator, slice| match slice {
            CudaStorageSlice::F32(slice) => broadcast_run(communicator, slice, start, count),
            CudaStorageSlice::F64(slice) => broadcast_run(communicator, slice, start, count),
            CudaStorageSlice::F16(slice) => broadcast_run(communicator, slice, start, count),
            CudaStorageSlice::BF16(slice) => broadcast_run(communicator, slice, start, count),
            CudaStorageSlice::U8(slice) => broadcast_run(communicator, slice, start, count),
            CudaStorageSlice::I16(slice) => broadcast_run(communicator, slice, start, count),
            CudaStorageSlice::U32(slice) => broadcast_run(communicator, slice, start, count),
            CudaStorageSlice::I32(slice) => broadcast_run(communicator, slice, start, count),
            CudaStorageSlice::I64(slice) => broadcast_run(communicator, slice, start, count),
            _ => bail!("parallel: a tensor's dtype is not supported"),
        });
        in_flight.map(drop)
    }

    fn start_sum(&self, vector: Tensor) -> Result<Pending> {
        let Device::Cuda(device) = vector.device().clone() else { return self.mpi.start_sum(vector) };
        let in_flight = self.launch(vector, &device, |communicator, slice| {
            let queued = match slice {
                CudaStorageSlice::F32(slice) => communicator.all_reduce_in_place(slice, &ReduceOp::Sum),
                CudaStorageSlice::F64(slice) => communicator.all_reduce_in_place(slice, &ReduceOp::Sum),
                _ => bail!("parallel: only f32 and f64 can be summed"),
            };
            queued.map(drop).map_err(failed)
        })?;
        Ok(Box::new(move || {
            let sum = in_flight.tensor.clone();
            drop(in_flight);
            Ok(sum)
        }))
    }

    fn overlaps(&self, device: &Device) -> bool {
        matches!(device, Device::Cuda(_)) || self.mpi.overlaps(device)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let Self { mpi, communicator } = *self;
        if let Some(communicator) = communicator.into_inner() {
            // Dropping it aborts what is under way, so every rank's work must have ended.
            communicator.stream().synchronize().w()?;
            mpi.gather(vec![0])?;
            drop(ManuallyDrop::into_inner(communicator));
        }
        Box::new(mpi).finish()
    }
}
