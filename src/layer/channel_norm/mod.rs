//! Norms with a weight and a bias for each channel.

pub(super) mod batch;
pub(super) mod group;
pub(super) mod instance;
mod tensors;
mod tracking;
mod two_buffers;

pub use batch::{
    BatchNorm1d, BatchNorm1dOptions, BatchNorm2d, BatchNorm2dOptions, BatchNorm3d, BatchNorm3dOptions, BatchNormNd,
    BatchNormNdOptions, SyncBatchNorm, SyncBatchNormOptions, convert_sync_batchnorm,
};
pub use group::{GroupNorm, GroupNormOptions, group_norm};
pub use instance::{
    InstanceNorm1d, InstanceNorm1dOptions, InstanceNorm2d, InstanceNorm2dOptions, InstanceNorm3d,
    InstanceNorm3dOptions, InstanceNormNd, InstanceNormNdOptions,
};
pub use tracking::NormFuncOptions;
pub use two_buffers::{BatchNorm, batch_norm};
