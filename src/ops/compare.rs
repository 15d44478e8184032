//! Comparisons, which give masks. They have no gradient, so they are candle's own.

use candle_core::op::CmpOp;
use candle_core::{DType, Result, Tensor};

use super::arithmetic::common_shape;
use super::integers::{holds, is_portable, of_integers, widened};
use super::operand::Argument;
use crate::tensor::check_room_like;

const NAME: &str = "comparison";

/// A mask in u8 of where `a` compares so with `b`, which broadcasts.
pub fn compare(a: &Tensor, b: Argument, op: CmpOp) -> Result<Tensor> {
    let dtype = a.dtype();
    let b = match b {
        // candle would round the number to the dtype, so −100 would become 0.
        Argument::Number(number) if dtype.is_int() && !(holds(dtype, number) && is_portable(dtype)) => {
            return of_integers(NAME, a, DType::U8, &|a| a.cmp(number, op));
        }
        Argument::Number(number) => return check_room_like(a, dtype).and_then(|()| a.cmp(number, op)),
        Argument::Tensor(b) => b,
    };
    let shape = common_shape(NAME, a, b)?;
    if !is_portable(dtype) {
        return of_integers(NAME, a, DType::U8, &|a| compare(a, Argument::Tensor(&widened(NAME, b)?), op));
    }
    let a = a.detach().broadcast_as(&shape)?;
    check_room_like(&a, DType::U8)?;
    a.cmp(&b.detach().broadcast_as(shape)?, op)
}

/// A mask of the elements that are `number`.
pub fn is_equal(x: &Tensor, number: f64) -> Result<Tensor> {
    compare(x, Argument::Number(number), CmpOp::Eq)
}
