//! BatchNorm, InstanceNorm and GroupNorm: one op, whose statistics are over different sets of elements.

mod across_ranks;
mod backward;
mod composed;
mod formulas;
mod forward;
mod sets;
mod statistics;

pub use forward::ChannelNorm;
pub use statistics::Running;
