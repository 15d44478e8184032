//! The hidden names that `hidden.rs` lacks, but for those that only the crate's own checks use.

use candle_core::Result;
use candle_layers::{__Field, __children, Generator, Layer, ReLU, Real};

use crate::check::names;

fn is_f64<R: Real>() -> bool {
    R::IS_F64
}

pub fn run() -> Result<()> {
    let mut act = ReLU::default();
    assert_eq!(names(__children(vec![("act", __Field::as_child(&mut act)), ("absent", None)])), ["act"]);
    act.reset_after_children(&mut Generator::new(0))?;
    act.unshare_hidden()?;
    act.set_borrows_statistics(true);
    assert!(act.bonds().is_none());
    assert!(is_f64::<f64>());
    Ok(())
}
