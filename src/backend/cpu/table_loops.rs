//! The filling of a formula's tables, and the loops that read them.
//!
//! Its own loop fills them, so a result that is looked up is the one that would be computed.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::sync::{LazyLock, Mutex};

use candle_core::DType;
use half::{bf16, f16};

use super::format::{Format, Half};
use super::loops::{Loop, Loops, Span};
use super::simd::InstructionSet;
use super::stage::Compute;
use super::table::{PATTERNS, Table, Tabulated};
use super::vector::{F32Vector, MAX_LANES, Vectorised};
use crate::tensor::lock;

/// The table for `loops`, which is made at the first call and then kept.
///
/// # Safety
/// They must have the inputs that `tabulated` says.
pub unsafe fn table_of(loops: &Loops, tabulated: Tabulated, dtype: DType, instructions: InstructionSet) -> Table {
    type Key = (usize, DType, Discriminant<InstructionSet>);
    static TABLES: LazyLock<Mutex<HashMap<Key, Table>>> = LazyLock::new(Mutex::default);

    let fill = || {
        // SAFETY: passed on to the caller.
        let results = unsafe { for_every_half(loops.in_f32, dtype, instructions) };
        match tabulated {
            Tabulated::Values(_) => {
                Table::Values(leaked(results.into_iter().map(|value| narrow(value, dtype)).collect()))
            }
            Tabulated::Slopes => Table::Slopes(leaked(results)),
        }
    };
    *lock(&TABLES).entry((loops.in_f32 as usize, dtype, discriminant(&instructions))).or_insert_with(fill)
}

/// The formula's result for each pattern of bits. If it has a second input, that is 1.
unsafe fn for_every_half(in_f32: Loop<f32>, dtype: DType, instructions: InstructionSet) -> Vec<f32> {
    let mut inputs = Vec::from_iter((0..=u16::MAX).map(|bits| widen(bits, dtype)));
    let mut results = vec![1.0; PATTERNS];
    let mut span = Span { columns: PATTERNS, ..f32::span(&[], 3, instructions) };
    span.operands[0] = inputs.as_mut_ptr();
    span.operands[1..3].fill(results.as_mut_ptr());
    // SAFETY: both vectors are that long, and the output takes the place of the ones.
    unsafe { in_f32(&span) };
    results
}

fn widen(bits: u16, dtype: DType) -> f32 {
    if dtype == DType::BF16 { bf16::from_bits(bits).to_f32() } else { f16::from_bits(bits).to_f32() }
}

fn narrow(value: f32, dtype: DType) -> u16 {
    if dtype == DType::BF16 { bf16::from_f32(value).to_bits() } else { f16::from_f32(value).to_bits() }
}

fn leaked<T>(entries: Vec<T>) -> &'static [T; PATTERNS] {
    (&*entries.leak()).try_into().expect("there is an entry for each pattern")
}

/// Stands in for the loop whose table the span holds.
///
/// # Safety
/// As for a [`Loop`].
pub unsafe fn look_up(span: &Span<f32>) {
    match span.table.expect("the span was made for this loop") {
        // SAFETY: passed on to the caller.
        Table::Values(values) => unsafe { look_up_values(span, values) },
        Table::Slopes(slopes) => span.instructions.run(SlopeLoop(span, slopes)),
    }
}

/// Where each operand's `row` starts.
#[inline(always)]
fn row_of<const OPERANDS: usize>(span: &Span<f32>, row: usize) -> [*mut u16; OPERANDS] {
    std::array::from_fn(|i| span.operands[i].cast::<u16>().wrapping_add(row * span.row_strides[i]))
}

unsafe fn look_up_values(span: &Span<f32>, values: &[u16; PATTERNS]) {
    const UNROLLED: usize = MAX_LANES / 2;
    for row in 0..span.rows {
        let [input, output] = row_of(span, row);
        for first in (0..span.columns).step_by(UNROLLED) {
            for column in (0..UNROLLED).map(|lane| first + lane) {
                // SAFETY: the span is in bounds, and its columns are a multiple of `MAX_LANES`.
                unsafe { output.add(column).write(values[usize::from(input.add(column).read())]) };
            }
        }
    }
}

/// Made only from the span of a [`Loop`], whose caller vouches for it.
struct SlopeLoop<'a>(&'a Span<f32>, &'a [f32; PATTERNS]);

impl SlopeLoop<'_> {
    #[inline(always)]
    fn over<V: F32Vector>(self, format: Half) {
        let Self(span, slopes) = self;
        for row in 0..span.rows {
            let [input, grad, output] = row_of(span, row);
            for first in (0..span.columns).step_by(V::LANES) {
                let mut factors = [0.0; MAX_LANES];
                // SAFETY: `LANES` divides the columns, and the span is in bounds.
                unsafe {
                    for lane in 0..V::LANES {
                        let bits = input.add(first + format.element_in::<V>(lane)).read();
                        factors[lane] = slopes[usize::from(bits)];
                    }
                    let grad: V = format.load(grad.cast(), first);
                    format.store(output.cast(), first, grad * V::load(factors.as_ptr()));
                }
            }
        }
    }
}

impl Vectorised for SlopeLoop<'_> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        // A loop for each type, so that the order of the lanes is a constant.
        match self.0.dtypes[0] {
            DType::BF16 => self.over::<V>(Half { is_bf16: true }),
            _ => self.over::<V>(Half { is_bf16: false }),
        }
    }
}
