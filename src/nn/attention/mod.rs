//! Fused attention. Whatever their names say, these functions run on every device, and take any batch and float dtype.

pub mod cpu_flash;
pub(super) mod scores;
pub mod varlen;

pub use candle_nn::attention::AttnMask;
pub use cpu_flash::flash_attn;
pub use cpu_flash::varlen::flash_attn_varlen_cpu;
pub use varlen::flash_attn_varlen_unfused;
