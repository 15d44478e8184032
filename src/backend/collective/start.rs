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
            None => "build it with the `mpi` feature of candle-layers",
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
        super::threads::share_cores(first_count(&["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"]));
    }
    let engine = super::mpi::Mpi::start()?;
    #[cfg(feature = "nccl")]
    let engine = super::nccl::Nccl::beside(engine);
    Ok(Some(Box::new(engine)))
}

fn launched_ranks() -> usize {
    let by_mpirun = first_count(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]);
    // srun also starts sweeps of separate programs, and one that was built without MPI is likely such.
    if cfg!(feature = "mpi") && by_mpirun == 1 { first_count(&["SLURM_STEP_NUM_TASKS"]) } else { by_mpirun }
}

/// The first of these environment variables that is set, or 1.
fn first_count(variables: &[&str]) -> usize {
    variables.iter().find_map(|name| std::env::var(name).ok()?.parse().ok()).unwrap_or(1).max(1)
}
