//! The names of the files in a folder, and of an adapter's tensors.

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

/// Whether the tensor is the first of an adapter's two factors, on a linear layer or an embedding.
pub fn is_first_factor(name: &str) -> bool {
    name.contains(".lora_A.") || name.ends_with(".lora_embedding_A")
}
