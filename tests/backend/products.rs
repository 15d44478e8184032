//! Matrix products of small integers, whose sums are exact in any order.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::testing::*;

use super::CPU;
use crate::common::{LAYOUTS, Layout, assert_refused, random, values, vector};

// Without Apple's framework, the reference CBLAS takes its calls.
#[cfg(all(feature = "cblas", not(feature = "accelerate")))]
#[link(name = "blas")]
unsafe extern "C" {}

/// Rows, terms and columns, on both sides of each edge of a band, a strip, a step and a segment.
const SHAPES: [[usize; 3]; 17] = [
    [0, 3, 4],
    [50, 0, 5],
    [1, 1, 1],
    [3, 70, 45],
    [6, 5, 70],
    [7, 1, 2],
    [8, 9, 15],
    [9, 17, 16],
    [10, 3, 33],
    [11, 4, 47],
    [47, 255, 64],
    [49, 513, 145],
    [97, 20, 257],
    [13, 600, 300],
    [1100, 30, 10],
    [10, 2100, 40],
    [20, 8200, 3],
];

fn integers(shape: &[usize], seed: u64, dtype: DType) -> Result<Tensor> {
    Ok((random(shape, seed) * 3.0)?.round()?.to_dtype(dtype)?)
}

/// `a · b + addend`, term by term.
fn exact(a: &Tensor, b: &Tensor, addend: &Tensor) -> Result<Vec<f64>> {
    let (rows, terms) = a.dims2()?;
    let columns = b.dim(1)?;
    let mut sums = values(&addend.broadcast_as((rows, columns))?);
    let [a, b] = [a, b].map(values);
    for (index, sum) in sums.iter_mut().enumerate() {
        let (row, column) = (index / columns, index % columns);
        *sum += (0..terms).map(|term| a[row * terms + term] * b[term * columns + column]).sum::<f64>();
    }
    Ok(sums)
}

fn check([rows, terms, columns]: [usize; 3], layouts: [Layout; 2], dtype: DType) -> Result<()> {
    let case = format!("{rows} × {terms} × {columns}, {layouts:?}, {dtype:?}");
    let a = layouts[0].store(&integers(&[rows, terms], 0, dtype)?)?;
    let b = layouts[1].store(&integers(&[terms, columns], 1, dtype)?)?;

    let zero = Tensor::zeros((), dtype, CPU)?;
    assert_eq!(values(&matmul(&a, &b, None)?.into_tensor()), exact(&a, &b, &zero)?, "{case}");
    let bias = integers(&[columns], 2, dtype)?;
    assert_eq!(values(&matmul(&a, &b, Some(&bias))?.into_tensor()), exact(&a, &b, &bias)?, "{case}");

    // The rows around the target show a write that strays.
    let surrounded = integers(&[rows + 2, columns], 3, dtype)?;
    let target = surrounded.narrow(0, 1, rows)?;
    let mut expected = values(&surrounded);
    expected.splice(columns..(rows + 1) * columns, exact(&a, &b, &target)?);
    add_product_into(&target, &a, &b)?;
    assert_eq!(values(&surrounded), expected, "{case}");
    Ok(())
}

#[test]
fn every_shape_is_exact() -> Result<()> {
    use Layout::{Contiguous, Transposed};
    // As in a linear layer: forward, and the gradients of its input and of its weight.
    let uses = [[Contiguous, Transposed], [Contiguous, Contiguous], [Transposed, Contiguous]];
    for shape in SHAPES {
        for layouts in uses {
            for (_, set) in InstructionSet::available() {
                set.force(|| check(shape, layouts, DType::F32))?;
            }
            check(shape, layouts, DType::F64)?;
        }
    }
    Ok(())
}

/// On both sides of the edges of a vector, a step and a task.
#[test]
fn a_few_rows_are_exact_in_every_dtype() -> Result<()> {
    for [rows, terms, columns] in [[1, 32, 32], [2, 33, 35], [3, 515, 63], [4, 37, 1100], [1, 16_400, 3]] {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            for layout in LAYOUTS {
                let a = layout.store(&integers(&[rows, terms], 0, DType::F32)?)?;
                let b = layout.store(&integers(&[terms, columns], 1, dtype)?)?;
                let bias = integers(&[columns], 2, DType::F32)?;
                let expected = exact(&a, &b, &bias)?;
                for (name, set) in InstructionSet::available() {
                    let case = format!("{rows} × {terms} × {columns}, {layout:?}, {dtype:?}, {name}");
                    assert_eq!(values(&set.force(|| unrounded_product(&a, &b, Some(&bias)))?), expected, "{case}");
                }
            }
        }
    }
    Ok(())
}

#[test]
fn every_pair_of_layouts_is_exact() -> Result<()> {
    for first in LAYOUTS {
        for second in LAYOUTS {
            check([53, 19, 37], [first, second], DType::F32)?;
            let a = first.store(&integers(&[53, 19], 0, DType::BF16)?)?;
            let b = second.store(&integers(&[19, 37], 1, DType::BF16)?)?;
            let expected = exact(&a, &b, &Tensor::new(0f32, CPU)?)?;
            assert_eq!(values(&unrounded_product(&a, &b, None)?), expected, "bf16, {first:?} and {second:?}");
        }
    }
    Ok(())
}

#[test]
fn a_product_is_added_to_its_own_operand_or_to_a_strided_target() -> Result<()> {
    let square = integers(&[8, 8], 0, DType::F32)?;
    let other = integers(&[8, 8], 1, DType::F32)?;
    for target in [square.clone(), integers(&[8, 8], 2, DType::F32)?.t()?] {
        let expected = exact(&square, &other, &target)?;
        add_product_into(&target, &square, &other)?;
        assert_eq!(values(&target), expected);
    }
    Ok(())
}

#[test]
fn matrices_that_do_not_fit_are_refused() -> Result<()> {
    let matrix = |rows, columns| integers(&[rows, columns], 0, DType::F32);
    let (a, b) = (matrix(8, 3)?, matrix(3, 4)?);
    assert_refused(matmul(&a, &matrix(4, 4)?, None), &["[8, 3]", "[4, 4]"]);
    assert_refused(matmul(&a, &b, Some(&integers(&[5], 0, DType::F32)?)), &["doesn't fit"]);
    assert_refused(matmul(&a, &b.to_dtype(DType::F64)?, None), &["dtype"]);
    assert_refused(add_product_into(&matrix(4, 8)?, &a, &b), &["can't be added to [4, 8]"]);
    Ok(())
}

/// Any number of threads gets some cut of the rows or of the columns, at multiples of 16.
#[cfg(not(feature = "cblas"))]
#[test]
fn a_row_or_a_column_has_the_same_bits_in_any_part_of_the_output() -> Result<()> {
    for [rows, terms, columns] in [[113, 700, 33], [49, 130, 529], [305, 40, 2]] {
        let a = random((rows, terms), 0);
        let b = random((columns, terms), 1).t()?;
        let bias = random(columns, 2);
        let whole = matmul(&a, &b, Some(&bias))?.into_tensor();
        for start in (16..rows).step_by(16).filter(|start| (rows - start) * columns > 256 && rows - start >= 16) {
            let part = matmul(&a.narrow(0, start, rows - start)?, &b, Some(&bias))?.into_tensor();
            assert_eq!(values(&part), values(&whole.narrow(0, start, rows - start)?), "from row {start}");
        }
        for start in (16..columns).step_by(16).filter(|start| columns - start >= 16) {
            let rest = |tensor: &Tensor| tensor.narrow(tensor.rank() - 1, start, columns - start);
            let part = matmul(&a, &rest(&b)?, Some(&rest(&bias)?))?.into_tensor();
            assert_eq!(values(&part), values(&rest(&whole)?), "from column {start}");
        }
    }
    Ok(())
}

/// The sums are exact in f32, so the one rounding is that of the exact result.
#[test]
fn half_types_are_rounded_once() -> Result<()> {
    use Layout::{Contiguous, Narrowed, Transposed};
    let uses = [[Contiguous, Transposed], [Narrowed, Contiguous], [Transposed, Narrowed]];
    for ([rows, terms, columns], dtype) in
        SHAPES.into_iter().flat_map(|shape| [(shape, DType::F16), (shape, DType::BF16)])
    {
        for layouts in uses {
            let case = format!("{rows} × {terms} × {columns}, {layouts:?}, {dtype:?}");
            let a = layouts[0].store(&integers(&[rows, terms], 0, dtype)?)?;
            let b = layouts[1].store(&integers(&[terms, columns], 1, dtype)?)?;
            let bias = integers(&[columns], 2, dtype)?;
            let sums = exact(&a, &b, &bias)?;
            let rounded = values(&vector(&sums, CPU, dtype));
            assert_eq!(values(&matmul(&a, &b, Some(&bias))?.into_tensor()), rounded, "{case}");
            assert_eq!(values(&unrounded_product(&a.to_dtype(DType::F32)?, &b, Some(&bias))?), sums, "{case}");

            let target = integers(&[rows, columns], 3, DType::F32)?;
            let expected = exact(&a, &b, &target)?;
            add_product_into(&target, &a, &b)?;
            assert_eq!(values(&target), expected, "{case}");
        }
    }
    Ok(())
}
