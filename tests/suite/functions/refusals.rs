//! Bad input gives an error that begins with the function's name, and never a panic.

use std::panic::catch_unwind;

use candle_core::{DType, Result, Tensor};
use candle_layers::Generator;
use candle_layers::functional::{self as f, PadMode};

use crate::CPU;
use crate::common::assert_refused;
use crate::common::vector;

/// A function's name, and a call of it on a 2×3 matrix of f32.
type Row = (&'static str, fn(&Tensor) -> Result<Tensor>);

const HUGE: usize = usize::MAX;
const NONE: &[Tensor] = &[];

fn assert_all_refused(rows: &[Row]) {
    let fault = |(index, &(name, call)): (usize, &Row)| {
        let outcome = match catch_unwind(|| call(&ones(&[2, 3]))) {
            Ok(Ok(tensor)) => format!("gave {:?}", tensor.shape()),
            Ok(Err(error)) if error.to_string().split([':', ' ']).next() == Some(name) => return None,
            Ok(Err(error)) => format!("was refused with: {error}"),
            Err(_) => "panicked".into(),
        };
        Some(format!("row {index}, {name}, {outcome}"))
    };
    let faults = Vec::from_iter(rows.iter().enumerate().filter_map(fault));
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn ones(shape: &[usize]) -> Tensor {
    Tensor::ones(shape, DType::F32, CPU).unwrap()
}

fn in_f64(x: &Tensor) -> Tensor {
    x.to_dtype(DType::F64).unwrap()
}

fn ids(id: i64, shape: &[usize]) -> Tensor {
    Tensor::full(id, shape, CPU).unwrap().contiguous().unwrap()
}

fn first(parts: Result<Vec<Tensor>>) -> Result<Tensor> {
    Ok(parts?.remove(0))
}

fn draw(weights: &[f64], samples: usize, replacement: bool) -> Result<Tensor> {
    f::multinomial(&vector(weights, CPU, DType::F32), samples, replacement, &mut Generator::new(0))
}

#[test]
fn ids_out_of_range() {
    assert_all_refused(&[
        ("gather", |x| f::gather(x, &ids(3, &[2, 1]), 1)),
        ("gather", |x| f::gather(x, &ids(-1, &[2, 1]), 1)),
        // As a u32 it would be zero.
        ("gather", |x| f::gather(x, &ids(1 << 32, &[2, 1]), 1)),
        ("index_select", |x| f::index_select(x, &ids(2, &[1]), 0)),
        // candle takes this one to mean a row of zeros.
        ("index_select", |x| f::index_select(x, &Tensor::new(&[u32::MAX], CPU)?, 0)),
        ("index_select", |_| f::index_select(&ones(&[0, 3]), &ids(0, &[1]), 0)),
        ("scatter", |x| f::scatter(x, &ids(2, &[2, 3]), x, 0)),
        ("scatter_add", |x| f::scatter_add(x, &ids(-1, &[2, 3]), x, 0)),
        ("index_add", |x| f::index_add(x, &ids(i64::MAX, &[2]), x, 0)),
        ("one_hot", |_| f::one_hot(&ids(3, &[2]), 3, DType::F32)),
        ("one_hot", |_| f::one_hot(&ids(-1, &[2]), 3, DType::F32)),
    ]);
}

#[test]
fn floats_as_ids_or_masks() {
    assert_all_refused(&[
        ("gather", |x| f::gather(x, x, 1)),
        ("index_select", |x| f::index_select(x, &ones(&[2]), 1)),
        ("scatter", |x| f::scatter(x, x, x, 1)),
        ("scatter_add", |x| f::scatter_add(x, x, x, 1)),
        ("index_add", |x| f::index_add(x, &ones(&[2]), x, 0)),
        ("one_hot", |x| f::one_hot(x, 3, DType::F32)),
        ("where_cond", |x| f::where_cond(x, x, x)),
        ("masked_fill", |x| f::masked_fill(x, x, 0.0)),
    ]);
}

#[test]
fn mixed_dtypes() {
    assert_all_refused(&[
        ("sub", |x| f::sub(x, in_f64(x))),
        ("div", |x| f::div(x, ids(1, &[3]))),
        ("clamp", |x| f::clamp(x, 0.0, in_f64(x))),
        ("where_cond", |x| f::where_cond(&ids(1, &[3]), x, in_f64(x))),
        ("matmul", |x| f::matmul(x, &in_f64(&x.t()?))),
        ("linear", |x| f::linear(x, x, Some(&in_f64(&ones(&[2]))))),
        ("einsum", |x| f::einsum("ij,ij", &[x, &in_f64(x)])),
        ("cosine_similarity", |x| f::cosine_similarity(x, &in_f64(x), 1)),
        ("scatter", |x| f::scatter(x, &ids(0, &[2, 3]), &in_f64(x), 0)),
        ("index_add", |x| f::index_add(x, &ids(0, &[2]), &in_f64(x), 0)),
        ("stack", |x| f::stack(&[x, &in_f64(x)], 0)),
    ]);
}

#[test]
fn shapes_that_do_not_fit() {
    assert_all_refused(&[
        ("sub", |x| f::sub(x, ones(&[2]))),
        ("pow", |x| f::pow(x, ones(&[0]))),
        ("clamp", |x| f::clamp(x, ones(&[4, 1, 1]), ones(&[5, 1, 1]))),
        ("where_cond", |x| f::where_cond(&ids(1, &[2]), x, 0.0)),
        ("masked_fill", |x| f::masked_fill(x, &ids(1, &[2]), 0.0)),
        ("matmul", |x| f::matmul(x, x)),
        ("matmul", |x| f::matmul(x, &ones(&[]))),
        ("matmul", |x| f::matmul(x, &ones(&[1, 2]))),
        ("matmul", |_| f::matmul(&ones(&[2, 1, 1]), &ones(&[3, 1, 1]))),
        ("linear", |x| f::linear(x, &x.t()?, None)),
        ("linear", |x| f::linear(x, x, Some(&ones(&[3])))),
        ("cosine_similarity", |x| f::cosine_similarity(x, &x.t()?, 1)),
        ("gather", |x| f::gather(x, &ids(0, &[2]), 0)),
        ("gather", |x| f::gather(x, &ids(0, &[3, 3]), 1)),
        ("index_select", |x| f::index_select(x, &ids(0, &[2, 2]), 0)),
        ("scatter", |x| f::scatter(x, &ids(0, &[2, 4]), x, 1)),
        ("scatter_add", |x| f::scatter_add(x, &ids(0, &[3, 3]), &ones(&[3, 3]), 1)),
        ("index_add", |x| f::index_add(x, &ids(0, &[3]), x, 0)),
        ("index_add", |x| f::index_add(x, &ids(0, &[2]), &ones(&[2, 1]), 0)),
        ("expand", |x| f::expand(x, (4, 3))),
        ("expand", |x| f::expand(x, 3)),
        ("stack", |x| f::stack(&[x, &ones(&[1, 3])], 0)),
        ("stack", |_| f::stack(NONE, 0)),
        ("split", |x| first(f::split(x, &[1, 1], 1))),
        ("t", |_| f::t(&ones(&[3]))),
        ("tril", |_| f::tril(&ones(&[3]), 0)),
        ("multinomial", |_| f::multinomial(&ones(&[2, 2, 2]), 1, true, &mut Generator::new(0))),
    ]);
}

#[test]
fn dims_that_are_missing_or_repeated() {
    assert_all_refused(&[
        ("sum", |x| f::sum(x, 2)),
        ("mean_keepdim", |x| f::mean_keepdim(x, (1, 1))),
        ("var", |x| f::var(x, candle_core::D::Minus(3))),
        ("cumsum", |x| f::cumsum(x, 2)),
        ("normalize", |x| f::normalize(x, HUGE)),
        ("gather", |x| f::gather(x, &ids(0, &[2, 3]), 2)),
        ("topk", |x| Ok(f::topk(x, 1, 2)?.0)),
        ("permute", |x| f::permute(x, (0, 0))),
        ("permute", |x| f::permute(x, 0)),
        ("squeeze", |x| f::squeeze(x, 2)),
        ("unsqueeze", |x| f::unsqueeze(x, 3)),
        ("flip", |x| f::flip(x, &[2])),
        ("roll", |x| f::roll(x, 1, 2)),
        ("flatten_from", |x| f::flatten_from(x, 2)),
        ("stack", |x| f::stack(&[x], 3)),
    ]);
}

#[test]
fn options_that_make_no_sense() {
    assert_all_refused(&[
        ("topk", |x| Ok(f::topk(x, 4, 1)?.0)),
        ("max", |_| f::max(&ones(&[2, 0]), 1)),
        ("min_all", |_| f::min_all(&ones(&[0]))),
        ("vector_norm", |_| f::vector_norm(&ones(&[0]), f64::INFINITY, 0)),
        ("vector_norm", |x| f::vector_norm(x, f64::NAN, 0)),
        ("unfold", |x| f::unfold(x, 1, 2, 0)),
        ("unfold", |x| f::unfold(x, 1, 4, 1)),
        ("chunk", |x| first(f::chunk(x, 0, 1))),
        ("pad", |x| f::pad(x, &[1], PadMode::Constant(0.0))),
        ("pad", |x| f::pad(x, &[1; 6], PadMode::Constant(0.0))),
        ("pad", |x| f::pad(x, &[-2, -2], PadMode::Constant(0.0))),
        ("pad", |x| f::pad(x, &[3, 0], PadMode::Reflect)),
        ("pad", |x| f::pad(x, &[0, 4], PadMode::Circular)),
        ("pad", |_| f::pad(&ones(&[2, 0]), &[1, 1], PadMode::Replicate)),
        ("rand", |_| f::rand(3, DType::U8, CPU, &mut Generator::new(0))),
    ]);
}

#[test]
fn bad_equations() {
    assert_all_refused(&[
        ("einsum", |_| f::einsum("", NONE)),
        ("einsum", |x| f::einsum("i", &[x])),
        ("einsum", |x| f::einsum("ijk", &[x])),
        ("einsum", |x| f::einsum("ii", &[x])),
        ("einsum", |x| f::einsum("ij,jk", &[x])),
        ("einsum", |x| f::einsum("ij", &[x, x])),
        ("einsum", |x| f::einsum("ij,jk", &[x, x])),
        ("einsum", |x| f::einsum("ij->k", &[x])),
        ("einsum", |x| f::einsum("ij->ii", &[x])),
        ("einsum", |x| f::einsum("ij->i->j", &[x])),
        ("einsum", |x| f::einsum("ij-i", &[x])),
        ("einsum", |x| f::einsum("i1", &[x])),
        ("einsum", |x| f::einsum("ié", &[x])),
        ("einsum", |x| f::einsum("..j", &[x])),
        ("einsum", |x| f::einsum("...i...", &[x])),
        ("einsum", |x| f::einsum("...,...", &[x, &x.t()?])),
    ]);
}

#[test]
fn sizes_that_overflow() {
    assert_all_refused(&[
        ("repeat", |x| f::repeat(x, (HUGE, 1))),
        ("repeat", |x| f::repeat(x, (1 << 32, 1 << 32))),
        ("expand", |x| f::expand(x, (HUGE, 2, 3))),
        ("split", |x| first(f::split(x, &[HUGE, 4], 1))),
        ("unfold", |x| f::unfold(x, 1, HUGE, HUGE)),
        ("topk", |x| Ok(f::topk(x, HUGE, 1)?.0)),
        ("one_hot", |_| f::one_hot(&ids(0, &[2]), HUGE, DType::F32)),
        ("pad", |x| f::pad(x, &[isize::MAX; 2], PadMode::Constant(0.0))),
        ("pad", |x| f::pad(x, &[isize::MIN; 2], PadMode::Replicate)),
        ("rand", |_| f::rand((HUGE, 2), DType::F32, CPU, &mut Generator::new(0))),
        ("randn", |_| f::randn(HUGE, DType::F32, CPU, &mut Generator::new(0))),
        ("multinomial", |_| draw(&[1.0], HUGE, true)),
    ]);
}

#[test]
fn weights_that_are_no_distribution() {
    assert_all_refused(&[
        ("multinomial", |_| draw(&[2.0, -1.0], 1, true)),
        ("multinomial", |_| draw(&[1.0, f64::NAN], 1, false)),
        ("multinomial", |_| draw(&[1.0, f64::INFINITY], 1, true)),
        ("multinomial", |_| draw(&[0.0, 0.0], 1, true)),
        ("multinomial", |_| draw(&[], 1, true)),
        ("multinomial", |_| draw(&[1.0, 1.0], 3, false)),
        // The second draw would have to be of an id whose weight is zero.
        ("multinomial", |_| draw(&[1.0, 0.0], 2, false)),
    ]);
}

#[test]
fn extreme_options_that_do_make_sense_are_not_refused() -> anyhow::Result<()> {
    let x = Tensor::new(&[[1f32, 2.0, 3.0]], CPU)?;
    assert_eq!(f::tril(&x, isize::MAX)?.to_vec2::<f32>()?, [[1.0, 2.0, 3.0]]);
    assert_eq!(f::tril(&x, isize::MIN)?.to_vec2::<f32>()?, [[0.0; 3]]);
    assert_eq!(f::triu(&x, isize::MIN)?.to_vec2::<f32>()?, [[1.0, 2.0, 3.0]]);
    assert_eq!(f::roll(&x, i32::MIN, 1)?.to_vec2::<f32>()?, [[3.0, 1.0, 2.0]]);
    assert_eq!(f::roll(&ones(&[0]), 1, 0)?.dims(), [0]);
    assert_eq!(f::unfold(&x, 1, 2, HUGE)?.to_vec3::<f32>()?, [[[1.0, 2.0]]]);
    assert_eq!(f::chunk(&x, HUGE, 1)?.len(), 3);
    Ok(())
}

#[test]
fn a_number_that_would_be_stored_as_an_infinity() -> anyhow::Result<()> {
    let x = Tensor::zeros(2, DType::F16, CPU)?;
    assert_refused(f::masked_fill(&x, &x.eq(0.0)?, -1e9), &["masked_fill", "-1e9", "f16"]);
    assert_refused(f::pad(&x, &[1, 1], PadMode::Constant(-1e9)), &["pad", "-1e9", "f16"]);
    Ok(())
}

#[test]
fn huge_views_take_no_memory_and_no_time() -> anyhow::Result<()> {
    let huge = |dtype| Tensor::zeros((), dtype, CPU)?.broadcast_as(1usize << 50);
    assert_refused(f::chunk(&huge(DType::F32)?, usize::MAX, 0), &["chunk"]);
    assert_refused(f::contiguous(&huge(DType::U8)?), &["not enough memory"]);
    assert_refused(f::roll(&huge(DType::U8)?, 1, 0), &["not enough memory"]);
    let nothing = |dtype| Tensor::zeros((0, 1usize << 50), dtype, CPU);
    let sums =
        f::scatter_add(&Tensor::zeros((0, 3), DType::F32, CPU)?, &nothing(DType::U32)?, &nothing(DType::F32)?, 1)?;
    assert_eq!(sums.dims(), [0, 3]);
    Ok(())
}
