//! Sums and products, with broadcasting. Each one's backward pass is another of them, so they have every derivative.

use candle_core::{DType, Result, Shape, Tensor};

use super::broadcast::{quotient_of_sum, unbroadcast};
use super::integers::{is_portable, of_integers, of_two_integers};
use super::operand::{Argument, Operand};
use crate::autograd::{Gradient, Op, Term};
use crate::backend::{Kernel, Mapped, PLUS, TIMES};
use crate::formula::{Map, Real};
use crate::tensor::{broadcast_shape, check_same_device, check_same_dtype};

/// `a + b`, for tensors of one dtype whose shapes broadcast. It saves nothing for the backward pass.
pub fn add(a: &Tensor, b: impl Operand) -> Result<Tensor> {
    match b.argument() {
        Argument::Number(number) => named_affine("add", a, 1.0, number),
        Argument::Tensor(b) => signed_sum("add", a, b, false),
    }
}

/// `a − b`, likewise.
pub fn sub(a: &Tensor, b: impl Operand) -> Result<Tensor> {
    match b.argument() {
        Argument::Number(number) => named_affine("sub", a, 1.0, -number),
        Argument::Tensor(b) => signed_sum("sub", a, b, true),
    }
}

/// `a · b`, element by element, for tensors of one dtype whose shapes broadcast.
pub fn mul(a: &Tensor, b: impl Operand) -> Result<Tensor> {
    match b.argument() {
        Argument::Number(number) => named_affine("mul", a, number, -0.0),
        Argument::Tensor(b) => product(a, b),
    }
}

/// `−x`.
pub fn neg(x: &Tensor) -> Result<Tensor> {
    named_affine("neg", x, -1.0, -0.0)
}

/// `x · mul + add`, rounded once.
pub fn affine(x: &Tensor, mul: f64, add: f64) -> Result<Tensor> {
    named_affine("affine", x, mul, add)
}

fn named_affine(name: &'static str, x: &Tensor, factor: f64, addend: f64) -> Result<Tensor> {
    if x.dtype().is_int() {
        return of_integers(name, x, x.dtype(), &|x| named_affine(name, x, factor, addend));
    }
    affine_as(name, x, [factor, addend], x.dtype())
}

/// `x · factor` in `dtype`.
pub fn scale(x: &Tensor, factor: f64, dtype: DType) -> Result<Tensor> {
    // Only −0 leaves every number as it is.
    affine_as("mul", x, [factor, -0.0], dtype)
}

fn affine_as(name: &'static str, x: &Tensor, options: [f64; 2], dtype: DType) -> Result<Tensor> {
    static KERNEL: Kernel = Kernel::map_with_halves::<Affine, _, _, _>();
    let x_dtype = x.dtype();
    let [factor, _] = options;
    let values = Mapped { name, kernel: &KERNEL, operands: &[x], options: &options, shape: x.shape() };
    Op::new(name, &[x])?.record(values.sum_to(x.shape(), dtype)?, move |grad| {
        let is_unchanged = factor == 1.0 && dtype == x_dtype;
        Ok(vec![Some(if is_unchanged { grad.into() } else { Term::made_by_op(scale(&grad, factor, x_dtype)?) })])
    })
}

fn signed_sum(name: &'static str, a: &Tensor, b: &Tensor, subtracts: bool) -> Result<Tensor> {
    static MINUS: Kernel = Kernel::map_with_halves::<Minus, _, _, _>();
    let shape = common_shape(name, a, b)?;
    if a.dtype().is_int() {
        let on_host = || of_two_integers(name, [a, b], &|a, b| signed_sum(name, a, b, subtracts));
        return if subtracts || !is_portable(a.dtype()) { on_host() } else { a.broadcast_add(b) };
    }
    let kernel = if subtracts { &MINUS } else { &PLUS };
    let sum = Mapped { name, kernel, operands: &[a, b], options: &[], shape: &shape }.sum_to(&shape, a.dtype())?;

    let [a_shape, b_shape] = [a, b].map(|operand| operand.shape().clone());
    Op::new(name, &[a, b])?.record_with_context(sum, move |context, grad| {
        let by_b = |grad: Gradient| match subtracts {
            true if grad.shape() == &b_shape => neg(&grad).map(Term::made_by_op),
            true => quotient_of_sum(&grad, &b_shape, -1.0, grad.dtype()).map(Term::made_by_op),
            false => unbroadcast(grad, &b_shape),
        };
        let shared = || Gradient::shared(grad.clone());
        Ok(match [context.wants(0), context.wants(1)] {
            // `b` gets a tensor of its own, so `a` may write this one.
            [true, true] if subtracts || grad.shape() != &b_shape => {
                let by_b = by_b(shared())?;
                vec![Some(unbroadcast(grad, &a_shape)?), Some(by_b)]
            }
            [true, true] => vec![Some(unbroadcast(shared(), &a_shape)?), Some(by_b(shared())?)],
            [true, false] => vec![Some(unbroadcast(grad, &a_shape)?), None],
            [false, _] => vec![None, Some(by_b(grad)?)],
        })
    })
}

fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let shape = common_shape("mul", a, b)?;
    match a.dtype() {
        dtype if !dtype.is_int() => mul_as(a, b, &shape, dtype),
        dtype if is_portable(dtype) => a.broadcast_mul(b),
        _ => of_two_integers("mul", [a, b], &product),
    }
}

/// `a · b` in `dtype`, for floats of any dtypes. It is broadcast to `shape`, and summed where that is smaller.
pub fn mul_as(a: &Tensor, b: &Tensor, shape: &Shape, dtype: DType) -> Result<Tensor> {
    const NAME: &str = "mul";
    // Each factor is saved only if the other one needs a gradient.
    let mut op = Op::new(NAME, &[a, b])?;
    let for_a = op.needs_grad(0).then(|| (op.save(b), a.shape().clone(), a.dtype()));
    let for_b = op.needs_grad(1).then(|| (op.save(a), b.shape().clone(), b.dtype()));
    let whole = broadcast_shape(NAME, &[a.dims(), b.dims(), shape.dims()])?;
    let products = Mapped { name: NAME, kernel: &TIMES, operands: &[a, b], options: &[], shape: &whole };
    op.record_with_context(products.sum_to(shape, dtype)?, move |context, grad| {
        let term =
            |(other, shape, dtype): &(Tensor, Shape, DType)| mul_as(&grad, other, shape, *dtype).map(Term::made_by_op);
        let wanted = [&for_a, &for_b].into_iter().zip(0..);
        wanted.map(|(saved, index)| saved.as_ref().filter(|_| context.wants(index)).map(term).transpose()).collect()
    })
}

/// Checks that two tensors go together, and gives the shape to which they broadcast.
pub fn common_shape(name: &'static str, a: &Tensor, b: &Tensor) -> Result<Shape> {
    check_same_dtype(name, ("first tensor", a), ("second", b))?;
    check_same_device(name, ("first tensor", a), ("second", b))?;
    broadcast_shape(name, &[a.dims(), b.dims()])
}

struct Affine;

impl Map<1, 1, 2> for Affine {
    #[inline(always)]
    fn apply<R: Real>([x]: [R; 1], [factor, addend]: [R; 2]) -> [R; 1] {
        [x.mul_add(factor, addend)]
    }
}

struct Minus;

impl Map<2, 1, 0> for Minus {
    #[inline(always)]
    fn apply<R: Real>([a, b]: [R; 2], _: [R; 0]) -> [R; 1] {
        [a - b]
    }
}
