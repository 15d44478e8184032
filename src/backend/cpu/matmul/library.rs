//! The call of `gemm`.

use super::product::Product;
use crate::backend::cpu::simd::InstructionSet;
use crate::backend::cpu::stage::Compute;

/// # Safety
/// The product's matrices must be in bounds, and no other thread may have its output.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub unsafe fn gemm<T: Compute>(product: Product<T>, instructions: InstructionSet) {
    let Product { a, b, output, output_stride, .. } = product;
    let one = T::from(1.0);
    // SAFETY: passed on to the caller.
    #[rustfmt::skip]
    unsafe {
        let adds = product.write_start();
        #[cfg(target_arch = "x86_64")]
        if matches!(instructions, InstructionSet::Avx2(_)) && T::DTYPE == candle_core::DType::F32 {
            return with_avx2(product, adds);
        }
        gemm::gemm(
            product.rows(), product.columns(), product.depth(),
            output, 1, output_stride as isize, adds,
            a.first, a.column_stride as isize, a.row_stride as isize,
            b.first, b.column_stride as isize, b.row_stride as isize,
            one, one, false, false, false, gemm::Parallelism::None,
        );
    };
}

/// `gemm::gemm` takes the widest vectors that the CPU has, whichever set was chosen. This names its kernels for AVX2.
/// They write columns, so they get the transposed product. `T` must be f32.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
unsafe fn with_avx2<T: Compute>(product: Product<T>, adds: bool) {
    use gemm_common::simd::{MixedSimd, V3};
    use gemm_f32::microkernel::fma::f32::{H_M, H_N, H_UKR, MR_DIV_N, NR, UKR};
    const LANES: usize = 8;

    let Product { a, b, output, output_stride, .. } = product;
    let simd = <V3 as MixedSimd<f32, f32, f32, f32>>::try_new().expect("the CPU has AVX2");
    // SAFETY: passed on to the caller.
    unsafe {
        gemm_common::gemm::gemm_basic_generic::<_, f32, LANES, { MR_DIV_N * LANES }, NR, MR_DIV_N, H_M, H_N>(
            simd, product.columns(), product.rows(), product.depth(),
            output.cast(), output_stride as isize, 1, adds,
            b.first.cast(), b.row_stride as isize, b.column_stride as isize,
            a.first.cast(), a.row_stride as isize, a.column_stride as isize,
            1.0, 1.0, false, false, false,
            |left, right, sum| left * right + sum, &UKR, &H_UKR, false, gemm::Parallelism::None,
        );
    }
}
