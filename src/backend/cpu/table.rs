//! A half type has only 65,536 values, so a long formula of one input is faster looked up than computed.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::sync::{LazyLock, Mutex};

use candle_core::DType;

use super::loops::{Loop, Span, Table};
use super::simd::InstructionSet;
use super::stage::Compute;
use super::vector::MAX_LANES;
use crate::tensor::lock;

/// The table of a loop over halves. That loop fills it, so the two agree to the bit.
///
/// # Safety
/// The loop must take one input, one output and no options.
pub unsafe fn of(body: Loop<f32>, dtype: DType, instructions: InstructionSet) -> &'static Table {
    type Key = (usize, DType, Discriminant<InstructionSet>);
    static TABLES: LazyLock<Mutex<HashMap<Key, &'static Table>>> = LazyLock::new(Mutex::default);

    lock(&TABLES).entry((body as usize, dtype, discriminant(&instructions))).or_insert_with(|| {
        let mut bits = Vec::from_iter(0..=u16::MAX);
        let mut span = Span { dtype, columns: bits.len(), ..f32::span(&[], 2, instructions) };
        span.operands[..2].fill(bits.as_mut_ptr().cast());
        // SAFETY: the input and the output are both `bits`, which is that long.
        unsafe { body(&span) };
        (&*bits.leak()).try_into().expect("there is an entry for each pattern")
    })
}

/// Stands in for the loop whose table the span holds.
///
/// # Safety
/// As for a [`Loop`].
pub unsafe fn look_up(span: &Span<f32>) {
    const UNROLLED: usize = MAX_LANES / 2;
    let table = span.table.expect("the span was made for this loop");
    for row in 0..span.rows {
        let [input, output] = [0, 1].map(|i| span.operands[i].cast::<u16>().wrapping_add(row * span.row_strides[i]));
        for first in (0..span.columns).step_by(UNROLLED) {
            for column in (0..UNROLLED).map(|lane| first + lane) {
                // SAFETY: the span is in bounds, and its columns are a multiple of `MAX_LANES`.
                unsafe { output.add(column).write(table[usize::from(input.add(column).read())]) };
            }
        }
    }
}
