//! MPI, for tensors on the host and, through it, on any device.
//!
//! One thread makes every MPI call, in the order in which they were asked for. So a sum goes on beside the backward
//! pass, whether or not the library advances its own non-blocking calls.

use std::mem::ManuallyDrop;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};

use bytemuck::Pod;
use candle_core::{DType, Device, Error, Result, Tensor, bail};
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};

use super::engine::{Engine, Pending, Place};
use crate::tensor::with_bytes_mut;
use crate::tensor::{Backend, download, overwrite, upload, zeros_on_host};

/// In one message. MPI counts in 32 bits, and a sum needs a copy of what it sends.
const MOST_ELEMENTS: usize = 1 << 23;

enum Request {
    Run(Box<dyn FnOnce(&SimpleCommunicator) + Send>),
    Finalize,
}

pub struct Mpi {
    place: Place,
    requests: Sender<Request>,
    thread: JoinHandle<()>,
}

/// The result of a request, once its turn has come.
struct Reply<T>(Receiver<T>);

impl<T> Reply<T> {
    fn wait(self) -> Result<T> {
        self.0.recv().map_err(|_| Error::msg("parallel: MPI has stopped"))
    }
}

impl Mpi {
    pub fn start() -> Result<Self> {
        if mpi::environment::is_initialized() {
            bail!("parallel: MPI has been started before, and a process can start it only once")
        }
        let (requests, queue) = channel();
        let thread = thread::Builder::new().name("mpi".into()).spawn(|| serve(queue))?;
        let engine = Self { place: Place::ALONE, requests, thread };
        let place = engine.request(|world| Place {
            rank: world.rank() as usize,
            size: world.size() as usize,
            local_rank: world.split_shared(world.rank()).rank() as usize,
        });
        Ok(Self { place: place.wait()?, ..engine })
    }

    fn request<T: Send + 'static>(&self, work: impl FnOnce(&SimpleCommunicator) -> T + Send + 'static) -> Reply<T> {
        let (sender, reply) = channel();
        // If the thread has ended, the sender goes with the request, and waiting says so.
        let _ = self.requests.send(Request::Run(Box::new(move |world| drop(sender.send(work(world))))));
        Reply(reply)
    }
}

fn serve(queue: Receiver<Request>) {
    let Some((universe, _)) = mpi::initialize_with_threading(Threading::Funneled) else { return };
    // Dropping it waits for all ranks, so a rank that has failed would hang, and the job with it.
    let universe = ManuallyDrop::new(universe);
    for request in queue {
        match request {
            Request::Run(work) => work(&universe.world()),
            Request::Finalize => return drop(ManuallyDrop::into_inner(universe)),
        }
    }
}

fn sum_in_place<T: Equivalence + Pod>(world: &SimpleCommunicator, bytes: &mut [u8]) {
    for part in bytemuck::cast_slice_mut::<u8, T>(bytes).chunks_mut(MOST_ELEMENTS) {
        let own = part.to_vec();
        world.all_reduce_into(&own, part, SystemOperation::sum());
    }
}

fn broadcast_in_place(world: &SimpleCommunicator, rank: usize, bytes: &mut [u8]) {
    for part in bytes.chunks_mut(MOST_ELEMENTS) {
        world.process_at_rank(rank as i32).broadcast_into(part);
    }
}

impl Engine for Mpi {
    fn place(&self) -> Place {
        self.place
    }

    fn gather(&self, words: Vec<u64>) -> Result<Vec<u64>> {
        let reply = self.request(move |world| {
            let mut all = vec![0; words.len() * world.size() as usize];
            world.all_gather_into(&words, &mut all);
            all
        });
        reply.wait()
    }

    fn maximum(&self, words: Vec<u64>) -> Result<Vec<u64>> {
        let reply = self.request(move |world| {
            let mut largest = vec![0; words.len()];
            world.all_reduce_into(&words, &mut largest, SystemOperation::max());
            largest
        });
        reply.wait()
    }

    fn bytes_from(&self, rank: usize, mut bytes: Vec<u8>) -> Result<Vec<u8>> {
        let reply = self.request(move |world| {
            let mut length = bytes.len() as u64;
            world.process_at_rank(rank as i32).broadcast_into(&mut length);
            bytes.resize(length as usize, 0);
            broadcast_in_place(world, rank, &mut bytes);
            bytes
        });
        reply.wait()
    }

    fn broadcast(&self, tensor: &Tensor) -> Result<()> {
        let is_source = self.place.rank == 0;
        let on_host = if is_source {
            download(&tensor.detach())?.contiguous()?
        } else {
            zeros_on_host(tensor.dims(), tensor.dtype())?
        };
        let reply = self.request(move |world| {
            let exchange = |bytes: &mut [u8]| {
                broadcast_in_place(world, 0, bytes);
                Ok(())
            };
            with_bytes_mut(&on_host, exchange).map(|()| on_host)
        });
        let values = reply.wait()??;
        if is_source { Ok(()) } else { overwrite(tensor, &values) }
    }

    fn start_sum(&self, vector: Tensor) -> Result<Pending> {
        let device = vector.device().clone();
        let on_host = download(&vector)?;
        let sum = match vector.dtype() {
            DType::F32 => sum_in_place::<f32>,
            DType::F64 => sum_in_place::<f64>,
            other => bail!("parallel: {} can't be summed", other.as_str()),
        };
        let reply = self.request(move |world| {
            let exchange = |bytes: &mut [u8]| {
                sum(world, bytes);
                Ok(())
            };
            with_bytes_mut(&on_host, exchange).map(|()| on_host)
        });
        Ok(Box::new(move || upload(&reply.wait()??, &device)))
    }

    fn overlaps(&self, device: &Device) -> bool {
        !Backend::of(device).is_gpu()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        let was_asked = self.requests.send(Request::Finalize).is_ok();
        if !was_asked || self.thread.join().is_err() {
            bail!("parallel: MPI has stopped")
        }
        Ok(())
    }
}
