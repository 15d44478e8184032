//! The names of the files in a folder.

pub const EXTENSION: &str = ".safetensors";
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
pub const MLX_ADAPTER_WEIGHTS: &str = "adapters.safetensors";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// A run that leaves out its base model has this in the place of [`WEIGHTS`].
pub const RUN_WITHOUT_BASE: &str = "run.safetensors";
/// The subfolder of a run's optimiser.
pub const STATES: &str = "optimiser";
