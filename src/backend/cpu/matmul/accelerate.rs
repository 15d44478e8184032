//! A whole product through Apple's CBLAS, which uses the chip's matrix units and has threads of its own.

use std::ffi::c_int;

use candle_core::DType;

use super::product::{Matrix, Product};
use crate::backend::cpu::stage::Compute;

// candle's `accelerate` feature links the library.
#[rustfmt::skip]
unsafe extern "C" {
    fn cblas_sgemm(
        order: c_int, a_form: c_int, b_form: c_int, rows: c_int, columns: c_int, depth: c_int,
        product_factor: f32, a: *const f32, a_stride: c_int, b: *const f32, b_stride: c_int,
        output_factor: f32, output: *mut f32, output_stride: c_int,
    );
    fn cblas_dgemm(
        order: c_int, a_form: c_int, b_form: c_int, rows: c_int, columns: c_int, depth: c_int,
        product_factor: f64, a: *const f64, a_stride: c_int, b: *const f64, b_stride: c_int,
        output_factor: f64, output: *mut f64, output_stride: c_int,
    );
}

/// Smaller products stay on our own threads, which take several of a stack at a time. This has not been timed on a Mac.
const FEWEST_MULTIPLICATIONS: usize = 1 << 12;

const ROW_MAJOR: c_int = 101;
const PLAIN: c_int = 111;
const TRANSPOSED: c_int = 112;

/// A matrix as CBLAS takes it: contiguous rows or columns, which don't overlap.
struct Operand {
    form: c_int,
    stride: c_int,
}

impl Operand {
    fn new<T>(Matrix { rows, columns, row_stride, column_stride, .. }: Matrix<T>) -> Option<Self> {
        let (form, stride) = if column_stride == 1 && row_stride >= columns {
            (PLAIN, row_stride)
        } else if row_stride == 1 && column_stride >= rows {
            (TRANSPOSED, column_stride)
        } else {
            return None;
        };
        Some(Self { form, stride: stride.try_into().ok()? })
    }
}

pub struct Call<T> {
    product: Product<T>,
    a: Operand,
    b: Operand,
    rows: c_int,
    columns: c_int,
    depth: c_int,
    output_stride: c_int,
}

impl<T: Compute> Call<T> {
    /// `None` for a small product, and for sizes and layouts that CBLAS doesn't take. It would end the process over them.
    pub fn new(product: Product<T>) -> Option<Self> {
        if (product.rows() * product.columns()).saturating_mul(product.depth()) < FEWEST_MULTIPLICATIONS {
            return None;
        }
        let size = |size: usize| c_int::try_from(size).ok().filter(|&size| size > 0);
        Some(Self {
            product,
            a: Operand::new(product.a)?,
            b: Operand::new(product.b)?,
            rows: size(product.rows())?,
            columns: size(product.columns())?,
            depth: size(product.depth())?,
            output_stride: size(product.output_stride)?,
        })
    }

    /// # Safety
    /// The product's matrices must be in bounds, and no other thread may have its output.
    #[rustfmt::skip]
    pub unsafe fn run(self) {
        let Self { product, a, b, rows, columns, depth, output_stride } = self;
        // SAFETY: passed on to the caller, and each arm casts to `T` itself. With a factor of 0, CBLAS doesn't read
        // the output.
        unsafe {
            let output_factor = u8::from(product.write_start());
            if T::DTYPE == DType::F32 {
                cblas_sgemm(
                    ROW_MAJOR, a.form, b.form, rows, columns, depth,
                    1.0, product.a.first.cast(), a.stride, product.b.first.cast(), b.stride,
                    output_factor.into(), product.output.cast(), output_stride,
                );
            } else {
                cblas_dgemm(
                    ROW_MAJOR, a.form, b.form, rows, columns, depth,
                    1.0, product.a.first.cast(), a.stride, product.b.first.cast(), b.stride,
                    output_factor.into(), product.output.cast(), output_stride,
                );
            }
        }
    }
}
