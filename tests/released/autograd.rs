//! The crate's own backward pass, recomputation, and the arithmetic and views of `functional`.

use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::Result;
use candle_layers::autograd::{backward, is_recomputing, no_grad, recompute};
use candle_layers::functional::{add, cat, mul, narrow, reshape, transpose};

use crate::check::{close, variable, vector};

pub fn run() -> Result<()> {
    let x = variable(vector(&[1.0, 2.0]));
    let rows = reshape(&cat(&[add(&x, &x)?, mul(&x, &x)?], 0)?, (2, 2))?;
    let first_of_each = narrow(&transpose(&rows, 0, 1)?, 0, 0, 1)?;
    close(&first_of_each, &[2.0, 1.0]);
    // The slope of 2x + x² is 2 + 2x.
    close(backward(&first_of_each)?.get(&x).unwrap(), &[4.0, 0.0]);
    assert!(!no_grad(|| mul(&x, &x))?.track_op());

    static RAN_AGAIN: AtomicBool = AtomicBool::new(false);
    let square = recompute([&x], |[x]| {
        RAN_AGAIN.store(is_recomputing(), Ordering::Relaxed);
        mul(x, x)
    })?;
    assert!(!RAN_AGAIN.load(Ordering::Relaxed));
    close(backward(&square)?.get(&x).unwrap(), &[2.0, 4.0]);
    assert!(RAN_AGAIN.load(Ordering::Relaxed));

    let y = vector(&[3.0, 5.0]);
    let [sum, product] = recompute([&x, &y], |[x, y]| Ok([add(x, y)?, mul(x, y)?]))?;
    close(backward(&add(&sum, &product)?)?.get(&x).unwrap(), &[4.0, 6.0]);
    Ok(())
}
