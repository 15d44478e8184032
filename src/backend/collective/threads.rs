//! Gives each rank its share of a machine's cores.
//!
//! candle starts a thread for every core of the machine, even in a process that is bound to one. Those threads spin
//! while they wait for each other, so with more of them than cores every op would wait for the scheduler.

use std::num::NonZeroUsize;

/// candle reads it when it first needs its threads, and has no other way to be told.
const VARIABLE: &str = "RAYON_NUM_THREADS";

/// Does nothing if the user has chosen a number, or the program has started a thread.
pub fn share_cores(ranks_on_machine: usize) {
    if std::env::var_os(VARIABLE).is_some() || num_threads::is_single_threaded() != Some(true) {
        return;
    }
    let allowed = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let share = (candle_core::utils::get_num_threads() / ranks_on_machine).clamp(1, allowed);
    // SAFETY: there is no other thread that could be reading the environment.
    unsafe { std::env::set_var(VARIABLE, share.to_string()) };
}
