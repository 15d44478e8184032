//! Joins the job that a launcher has started.

use candle_core::{Result, bail};

use super::engine::Engine;

/// The engine that the crate's features ask for, if they ask for one.
pub fn start() -> Result<Option<Box<dyn Engine>>> {
    let engine = engine()?;
    let launched = launched_ranks();
    // Each would take itself for rank 0, train alone, and save over the others.
    if launched > 1 && engine.as_ref().is_none_or(|engine| engine.place().size == 1) {
        let remedy = match engine {
            Some(_) => "use the launcher of the MPI that it was built with, or give srun `--mpi=pmix` or `--mpi=pmi2`",
            None => "build it with the `mpi` feature of candle-layers, or for separate runs give srun `--mpi=none`",
        };
        bail!("parallel: this program was launched as {launched} ranks, but they can't reach each other; {remedy}")
    }
    Ok(engine)
}

#[cfg(not(feature = "mpi"))]
fn engine() -> Result<Option<Box<dyn Engine>>> {
    Ok(None)
}

#[cfg(feature = "mpi")]
fn engine() -> Result<Option<Box<dyn Engine>>> {
    if launched_ranks() > 1 {
        // Open MPI's name, and MPICH's. Slurm confines each task to its own cores.
        let on_machine = count_in("OMPI_COMM_WORLD_LOCAL_SIZE").or(count_in("MPI_LOCALNRANKS"));
        super::threads::share_cores(on_machine.unwrap_or(1));
    }
    let engine = super::mpi::Mpi::start()?;
    #[cfg(feature = "nccl")]
    let engine = super::nccl::Nccl::beside(engine);
    Ok(Some(Box::new(engine)))
}

pub fn launched_ranks() -> usize {
    let is_set = |name| std::env::var_os(name).is_some();
    // srun also starts shells, and sweeps of separate programs.
    let is_slurm_rank = !is_set("SLURM_PTY_PORT") && (cfg!(feature = "mpi") || is_set("PMIX_RANK"));
    let by_slurm = count_in("SLURM_STEP_NUM_TASKS").filter(|_| is_slurm_rank);
    count_in("OMPI_COMM_WORLD_SIZE").or(count_in("PMI_SIZE")).or(by_slurm).unwrap_or(1)
}

fn count_in(variable: &str) -> Option<usize> {
    std::env::var(variable).ok()?.parse().ok().filter(|&count| count > 0)
}
