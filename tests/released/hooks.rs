//! The hidden names that `hidden.rs` lacks.

use candle_core::Result;
use candle_layers::{__Field, __Tally, __children, __compile_kernels, __tally, Generator, Layer, ReLU, Real};

use crate::check::{CPU, names};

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

    let (result, tally) = __tally(|| 7u32);
    assert_eq!((result, tally), (7, __Tally::default()));
    assert_eq!([tally.launches, tally.half_roundings, tally.additions], [0usize; 3]);
    assert_eq!([tally.readbacks, tally.uploads, tally.waits_to_free_uploads, tally.most_pooled_bytes], [0usize; 4]);
    assert!(__compile_kernels(CPU, || ())?.is_empty());
    Ok(())
}
