//! candle-nn's CUDA kernels for a mixture of experts. They have no backward pass, so a tracked input is an error.

use candle_core::quantized::QTensor;
use candle_core::{DType, Result, Tensor, bail};

use crate::autograd::requires_grad;

/// [`candle_nn::moe::moe_gemm`], for inference.
pub fn moe_gemm(
    input: &Tensor,
    weights: &Tensor,
    topk_weights: &Option<Tensor>,
    sorted_token_ids: &Tensor,
    experts_ids: &Tensor,
    topk: usize,
    is_prefill: bool,
) -> Result<Tensor> {
    check_untracked("moe_gemm", [input, weights].into_iter().chain(topk_weights))?;
    candle_nn::moe::moe_gemm(input, weights, topk_weights, sorted_token_ids, experts_ids, topk, is_prefill)
}

/// [`candle_nn::moe::moe_gemm_gguf`], for inference.
#[expect(clippy::too_many_arguments, reason = "candle-nn's signature")]
pub fn moe_gemm_gguf(
    input: &Tensor,
    weights: &QTensor,
    topk_weights: &Option<Tensor>,
    sorted_token_ids: &Tensor,
    experts_ids: &Tensor,
    topk: usize,
    is_prefill: bool,
    dtype: DType,
) -> Result<Tensor> {
    check_untracked("moe_gemm_gguf", [input].into_iter().chain(topk_weights))?;
    candle_nn::moe::moe_gemm_gguf(input, weights, topk_weights, sorted_token_ids, experts_ids, topk, is_prefill, dtype)
}

fn check_untracked<'a>(name: &str, mut inputs: impl Iterator<Item = &'a Tensor>) -> Result<()> {
    if inputs.any(requires_grad) {
        bail!("{name}: an input is tracked, but this kernel has no backward pass; run it under `no_grad`")
    }
    Ok(())
}
