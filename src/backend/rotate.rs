//! Turns pairs of elements along the last dimension.

use candle_core::{D, Result, Tensor};

use super::basic::CAST;
use super::kernel::Kernel;
use super::launch::Launch;
use crate::formula::{Map, Real};
use crate::tensor::{Fresh, Unwritten, contiguous_strides};

const NAME: &str = "rotary_embedding";

struct Rotate;

impl Map<4, 2, 1> for Rotate {
    #[inline(always)]
    fn apply<R: Real>([first, second, cos, sin]: [R; 4], [direction]: [R; 1]) -> [R; 2] {
        let sin = sin * direction;
        [first.mul_add(cos, -(second * sin)), second.mul_add(cos, first * sin)]
    }
}

/// A contiguous copy of `x` whose first pairs are turned, forward if `direction` is 1 and back if it is -1. `cos` and
/// `sin` have the shape of `x`, but one element for each pair. A pair is two neighbours if `interleaved`, and otherwise
/// one element of each half.
pub fn rotate(x: &Tensor, [cos, sin]: [&Tensor; 2], interleaved: bool, direction: f64) -> Result<Fresh> {
    const ROTATE: Kernel = Kernel::map::<Rotate, _, _, _>();
    let pairs = cos.dim(D::Minus1)?;
    let rest = x.narrow(D::Minus1, 2 * pairs, x.dim(D::Minus1)?.saturating_sub(2 * pairs))?;
    let strides = contiguous_strides(x.dims());
    let mut turned = Unwritten::new(x.shape().clone(), x.dtype(), x.device())?;
    Launch::new(NAME, &CAST, &rest).read(&rest)?.run_into(&mut turned, x.dtype(), &[2 * pairs], &strides)?;

    let (step, gap) = if interleaved { (2, 1) } else { (1, pairs) };
    let members = |first| -> Result<Tensor> {
        if pairs == 0 || !interleaved {
            return x.narrow(D::Minus1, first * gap, pairs);
        }
        let neighbours = x.narrow(D::Minus1, 0, 2 * pairs)?.unfold(D::Minus1, 2, 2)?;
        neighbours.narrow(D::Minus1, first, 1)?.squeeze(D::Minus1)
    };
    let [first, second] = [members(0)?, members(1)?];
    let options = [direction];
    let launch = Launch::new(NAME, &ROTATE, &first).options(&options);
    let launch = launch.read_all([&first, &second, cos, sin])?;
    launch.run_into(&mut turned, x.dtype(), &[0, gap], &[&strides[..x.rank() - 1], &[step]].concat())?;
    // SAFETY: the pairs and the rest cover each row.
    Ok(unsafe { turned.assume_written() })
}
