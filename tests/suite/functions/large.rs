//! Seeded shapes that are large enough for threads, strips and chunks. The values are small integers, whose sums are
//! exact in any order, so candle's f64 gives the right answer.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::Generator;
use candle_layers::functional as f;

use super::value_and_gradient;
use crate::CPU;
use crate::common::*;

const SHAPES: [[usize; 3]; 8] = [
    [3, 70, 530],
    [1100, 9, 7],
    [2, 2100, 37],
    [5, 3, 4500],
    [300, 130, 2],
    [17, 66, 64],
    [1, 1, 70_001],
    [2500, 3, 5],
];

fn integers(shape: &[usize], seed: u64) -> Result<Tensor> {
    Ok((random(shape, seed) * 3.0)?.round()?)
}

fn ids(shape: &[usize], count: usize) -> Result<Tensor> {
    Ok((f::rand(shape, DType::F64, CPU, &mut Generator::new(1))? * count as f64)?.to_dtype(DType::U32)?)
}

fn exact(x: &Tensor) -> Result<Tensor> {
    Ok(x.to_dtype(DType::F64)?.contiguous()?)
}

fn each_input(check: impl Fn(&Tensor) -> Result<()>) -> Result<()> {
    for shape in SHAPES {
        for layout in LAYOUTS {
            check(&layout.store(&integers(&shape, 0)?)?)
                .map_err(|error| error.context(format!("{shape:?}, {layout:?}")))?;
        }
    }
    Ok(())
}

fn same(actual: &Tensor, expected: &Tensor) -> Result<()> {
    check_close(&values(actual), &values(expected), 0.0, 0.0)
}

#[test]
fn maps_of_operands_that_lie_alike() -> Result<()> {
    each_input(|x| {
        let later = x.narrow(2, 1, x.dim(2)? - 1)?;
        let earlier = x.narrow(2, 0, x.dim(2)? - 1)?;
        same(&f::sub(&later, &earlier)?, &(exact(&later)? - exact(&earlier)?)?)?;
        FLOATS.into_iter().try_for_each(|dtype| same(&f::to_dtype(x, dtype)?, x))
    })
}

const AXES: [&[usize]; 7] = [&[0], &[1], &[2], &[0, 1], &[0, 2], &[1, 2], &[0, 1, 2]];

#[test]
fn reductions_over_any_axes() -> Result<()> {
    each_input(|x| {
        for axes in AXES {
            let sums = exact(x)?.sum_keepdim(axes)?;
            same(&f::sum_keepdim(x, axes)?, &sums)?;
            let terms = (x.elem_count() / sums.elem_count()) as f64;
            check_close(&values(&f::mean_keepdim(x, axes)?), &values(&(&sums / terms)?), 1e-7, 0.0)?;
            let least = axes.iter().try_fold(exact(x)?, |x, &axis| x.min_keepdim(axis))?;
            same(&f::min_keepdim(x, axes)?, &least)?;
            let [_, by_factor] = value_and_gradient(|factor| f::mul(x, factor), &integers(sums.dims(), 1)?, x)?;
            check_close(&by_factor, &values(&exact(x)?.sqr()?.sum(axes)?), 0.0, 0.0)?;
        }
        Ok(())
    })
}

#[test]
fn a_sum_has_the_same_bits_in_every_layout_and_instruction_set() -> Result<()> {
    for shape in SHAPES {
        for axes in AXES {
            let x = random(&shape, 0);
            let expected = f::sum(&x, axes)?;
            for layout in LAYOUTS.into_iter().filter(|&layout| layout != Layout::Broadcast) {
                same(&f::sum(&layout.store(&x)?, axes)?, &expected)?;
            }
            for (_, set) in candle_layers::testing::InstructionSet::available() {
                same(&set.force(|| f::sum(&x, axes))?, &expected)?;
            }
        }
    }
    Ok(())
}

/// At most one of the offsets puts the row at the start of a cache line.
#[test]
fn a_broadcast_row_may_start_at_any_address() -> Result<()> {
    let (x, row) = (integers(&[70, 128], 0)?, integers(&[130], 1)?);
    for dtype in [DType::F32, DType::F64, DType::F16, DType::BF16] {
        for offset in 0..2 {
            let expected = x.broadcast_add(&row.narrow(0, offset, 128)?)?;
            let (x, row) = (x.to_dtype(dtype)?, row.to_dtype(dtype)?.narrow(0, offset, 128)?);
            for (name, set) in candle_layers::testing::InstructionSet::available() {
                assert!(values(&set.force(|| f::add(&x, &row))?) == values(&expected), "{dtype:?} on {name}");
            }
        }
    }
    Ok(())
}

#[test]
fn indexed_reads_and_sums() -> Result<()> {
    each_input(|x| {
        for dim in 0..3 {
            let (wide, size) = (exact(x)?, x.dim(dim)?);
            let of_elements = ids(x.dims(), size)?;
            for ids in [of_elements.clone(), Layout::Transposed.store(&of_elements)?] {
                same(&f::gather(x, &ids, dim)?, &wide.gather(&of_elements, dim)?)?;
                same(&f::scatter_add(x, &ids, x, dim)?, &wide.scatter_add(&of_elements, &wide, dim)?)?;
                same(&f::scatter(x, &ids, &x.neg()?, dim)?, &wide.scatter(&of_elements, &wide.neg()?, dim)?)?;
            }
            let of_slices = ids(&[size], size)?;
            same(&f::index_select(x, &of_slices, dim)?, &wide.index_select(&of_slices, dim)?)?;
            same(&f::index_add(x, &of_slices, x, dim)?, &wide.index_add(&of_slices, &wide, dim)?)?;
            same(&f::flip(x, &[dim])?, &wide.flip(&[dim])?)?;
        }
        Ok(())
    })
}

#[test]
fn scans_and_sorts() -> Result<()> {
    each_input(|x| {
        for dim in 0..3 {
            let lines = |x: &Tensor| x.transpose(dim, 2).map(|turned| values(&turned));
            let (mut sums, mut order) = (lines(x)?, Vec::new());
            let (length, k) = (x.dim(dim)?, x.dim(dim)?.div_ceil([2, 9, 40][dim]));
            for line in sums.chunks_mut(length) {
                let mut positions = Vec::from_iter(0..length);
                positions.sort_by(|&a, &b| line[b].partial_cmp(&line[a]).unwrap());
                order.extend(positions[..k].iter().map(|&position| position as f64));
                (1..length).for_each(|position| line[position] += line[position - 1]);
            }
            check_close(&lines(&f::cumsum(x, dim)?)?, &sums, 0.0, 0.0)?;
            check_close(&lines(&f::topk(x, k, dim)?.1)?, &order, 0.0, 0.0)?;
        }
        Ok(())
    })
}

#[test]
fn stacks_of_products() -> Result<()> {
    for [count, rows, depth, columns] in [[3, 150, 70, 90], [64, 5, 40, 33], [2, 300, 600, 20], [9000, 3, 4, 3]] {
        let [left, right] = [integers(&[count, rows, depth], 0)?, integers(&[count, depth, columns], 1)?];
        let expected = exact(&left)?.matmul(&exact(&right)?)?;
        for dtype in FLOATS {
            let [left, right] = [&left, &right].map(|factor| place(factor, CPU, dtype));
            same(&f::matmul(&left, &Layout::Transposed.store(&right)?)?, &expected.to_dtype(dtype)?)?;
        }
    }
    Ok(())
}
