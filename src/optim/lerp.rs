//! Running means that are kept in place.

use candle_core::{Result, Tensor};

use crate::backend::{Kernel, Launch};
use crate::formula::{Map, Real};

/// The launch that moves `mean` toward `values` by `rate` of the way.
pub fn move_toward<'a>(name: &'static str, mean: &'a Tensor, values: &'a Tensor, rate: f64) -> Result<Box<Launch<'a>>> {
    static KERNEL: Kernel = Kernel::map::<Lerp, _, _, _>();
    Launch::new(name, &KERNEL, mean).options(&[rate]).update(mean)?.read(values)
}

struct Lerp;

impl Map<2, 1, 1> for Lerp {
    /// A mask's infinity stays, and a rate of 1 gives an exact copy.
    #[inline(always)]
    fn apply<R: Real>([mean, value]: [R; 2], [rate]: [R; 1]) -> [R; 1] {
        [R::select(rate.equals(1.0) | mean.equals(value), value, (value - mean).mul_add(rate, mean))]
    }
}
