//! Bad input is refused by its cause.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_layers::*;

use crate::CPU;
use crate::common::*;

#[test]
fn bags_must_lie_in_order_within_their_ids() -> Result<()> {
    let layer = EmbeddingBagOptions::new(5, 2).build(DType::F32, CPU, &mut Generator::new(0))?;
    let ids = Tensor::new(&[0u32, 1, 4], CPU)?;
    for offsets in [&[1, 2][..], &[0, 2, 1], &[0, 4], &[0, usize::MAX]] {
        assert_refused(layer.forward_with_offsets(&ids, offsets, None), &["embedding_bag", "offset"]);
    }
    assert_refused(layer.forward_with_offsets(&ids, &[0], Some(&random(3, 0))), &["only the mode sum"]);
    assert_refused(layer.forward(&ids), &["matrix", "[3]"]);
    assert_refused(layer.forward(&Tensor::new(&[[5u32]], CPU)?), &["5"]);
    Ok(())
}

#[test]
fn lengths_must_fit_their_batch() -> Result<()> {
    let layer = RNNOptions::new(2, 3).build(DType::F32, CPU, &mut Generator::new(0))?;
    let x = random((4, 2, 2), 0);
    for lengths in [&[4][..], &[4, 5], &[0, 4], &[1, 2, 3]] {
        assert_refused(layer.forward_with_lengths(&x, lengths, None), &["length"]);
    }
    let targets = Tensor::new(&[[1u32, 0], [1, 1]], CPU)?;
    assert_refused(loss::ctc_loss(&x, &targets, &[4, 5], &[1, 1]), &["length is 5", "4 steps"]);
    assert_refused(loss::ctc_loss(&x, &targets, &[4, 4], &[2, 1]), &["target 0", "blank"]);
    assert_refused(loss::ctc_loss(&x, &targets, &[4, 4], &[1, usize::MAX]), &["target_lengths"]);
    Ok(())
}

#[test]
fn sizes_that_do_not_fit_are_named() -> Result<()> {
    let x = random((1, 3, 4, 4), 0);
    assert_refused(functional::pixel_shuffle(&x, 2), &["pixel_shuffle", "3"]);
    assert_refused(functional::pixel_unshuffle(&x, 3), &["pixel_unshuffle", "4"]);
    assert_refused(functional::col2im(&random((1, 4, 5), 0), FoldOptions::new(4, 2)), &["5", "9"]);
    let unpool = MaxUnpool2d::new(MaxUnpool2dOptions::new(2))?;
    assert_refused(unpool.forward(&x, &Tensor::full(64u32, x.shape(), CPU)?), &["64"]);
    let bilinear = BilinearOptions::new(4, 2, 1).build(DType::F32, CPU, &mut Generator::new(0))?;
    assert_refused(bilinear.forward(&x, &x), &["bilinear", "4"]);
    assert_refused(loss::gaussian_nll_loss(&x, &x, &x), &["var", "negative"]);
    Ok(())
}
