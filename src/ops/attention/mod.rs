//! Scaled dot-product attention.

mod call;
mod composed;
mod fitting;

pub use call::AttentionCall;
pub use fitting::check_mask;
