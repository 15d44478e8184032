//! The innermost loops: the only CPU code that is compiled again for each formula.

use std::marker::PhantomData;

use candle_core::DType;

use super::format::{Format, Half, Mixed, Plain};
use super::lane_rows::LaneRows;
use super::passes::CpuRow;
use super::simd::InstructionSet;
use super::table::{Table, Tabulated};
use super::vector::{F32Vector, Vector, Vectorised};
use crate::backend::signature::{MAX_OPERANDS, MAX_OPTIONS};
use crate::formula::{MAX_ROW_RESULTS, Map, RowMap};

/// Rows of contiguous operands, which a loop can run over as they are.
///
/// For an elementwise loop, their length is a multiple of `MAX_LANES`, and the draws follow the outputs.
#[derive(Clone, Copy)]
pub struct Span<T> {
    pub instructions: InstructionSet,
    /// What each operand really points to: `T`, but for [`Loops::halves`] and [`Loops::mixed`].
    pub dtypes: [DType; MAX_OPERANDS],
    /// For the loop that looks its results up.
    pub table: Option<Table>,
    pub options: [T; MAX_OPTIONS],
    pub operands: [*mut T; MAX_OPERANDS],
    pub operand_count: usize,
    pub columns: usize,
    pub rows: usize,
    pub row_strides: [usize; MAX_OPERANDS],
}

/// # Safety
/// The span must hold the formula's operands, with all their elements in bounds, and no other thread may be
/// writing them.
pub type Loop<T> = unsafe fn(&Span<T>);

#[derive(Clone, Copy)]
pub struct Loops {
    pub in_f32: Loop<f32>,
    pub in_f64: Loop<f64>,
    /// Takes a span whose operands all point to bf16 values, or all to f16. It needs SIMD.
    pub halves: Option<Loop<f32>>,
    /// Takes a span in which each operand is f16, bf16 or f32. It needs SIMD.
    pub mixed: Option<Loop<f32>>,
    /// What a [`Table`] would hold to stand in for `halves`.
    pub tabulated: Option<Tabulated>,
    /// Takes a span whose operands are all transposed, so that `row_strides` lead from one column to the next. It
    /// needs SIMD.
    pub short_rows: Option<Loop<f32>>,
}

impl Loops {
    pub const fn map<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize>() -> Self {
        Self {
            in_f32: |span| span.instructions.run(MapLoop::<M, _, I, O, P>(span, PhantomData)),
            in_f64: |span| MapLoop::<M, _, I, O, P>(span, PhantomData).over::<f64, _>([Plain; MAX_OPERANDS]),
            halves: None,
            mixed: None,
            tabulated: None,
            short_rows: None,
        }
    }

    pub const fn with_halves<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize>(mut self) -> Self {
        if !M::RANDOM {
            self.halves =
                Some(|span| span.instructions.run_simd(OverHalves(MapLoop::<M, _, I, O, P>(span, PhantomData))));
        }
        self
    }

    pub const fn with_mixed<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize>(mut self) -> Self {
        assert!(!M::RANDOM, "the draws would have no room");
        self.mixed = Some(|span| span.instructions.run_simd(OverMixed(MapLoop::<M, _, I, O, P>(span, PhantomData))));
        self
    }

    pub const fn rows<M: RowMap<I, P>, const I: usize, const P: usize>() -> Self {
        Self {
            in_f32: |span| span.instructions.run(RowLoop::<M, _, I, P>(span, PhantomData)),
            in_f64: |span| RowLoop::<M, _, I, P>(span, PhantomData).over::<f64>(),
            halves: None,
            mixed: None,
            tabulated: None,
            short_rows: None,
        }
    }

    pub const fn with_short_rows<M: RowMap<I, P>, const I: usize, const P: usize>(mut self) -> Self {
        self.short_rows = Some(|span| span.instructions.run_simd(ShortRowsLoop::<M, I, P>(span, PhantomData)));
        self
    }
}

#[inline(always)]
fn splat_options<V: Vector, const P: usize>(span: &Span<V::Element>) -> [V; P] {
    let mut options = [V::from(0.0); P];
    for i in 0..P {
        options[i] = V::splat(span.options[i]);
    }
    options
}

/// Made only from the span of a [`Loop`], whose caller vouches for it.
struct MapLoop<'a, M, T, const I: usize, const O: usize, const P: usize>(&'a Span<T>, PhantomData<M>);

impl<M: Map<I, O, P>, T: Copy, const I: usize, const O: usize, const P: usize> MapLoop<'_, M, T, I, O, P> {
    #[inline(always)]
    fn over<V: Vector<Element = T>, F: Format<V>>(self, formats: [F; MAX_OPERANDS]) {
        let Span { mut operands, columns, rows, row_strides, .. } = *self.0;
        let mut options = splat_options::<V, P>(self.0);
        for _ in 0..rows {
            let mut index = 0;
            while index < columns {
                // SAFETY: `LANES` divides `columns`, and the span is in bounds.
                unsafe {
                    let mut inputs = [V::from(0.0); I];
                    for i in 0..I {
                        inputs[i] = formats[i].load(operands[i], index);
                    }
                    if M::RANDOM
                        && let Some(draw) = options.last_mut()
                    {
                        *draw = formats[I + O].load(operands[I + O], index);
                    }
                    let outputs = M::apply(inputs, options);
                    for o in 0..O {
                        formats[I + o].store(operands[I + o], index, outputs[o]);
                    }
                }
                index += V::LANES;
            }
            for i in 0..I + O + usize::from(M::RANDOM) {
                operands[i] = operands[i].wrapping_byte_add(row_strides[i] * formats[i].bytes());
            }
        }
    }
}

impl<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize> Vectorised for MapLoop<'_, M, f32, I, O, P> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        self.over::<V, _>([Plain; MAX_OPERANDS]);
    }
}

struct OverHalves<L>(L);

impl<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize> Vectorised
    for OverHalves<MapLoop<'_, M, f32, I, O, P>>
{
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let Self(body @ MapLoop(span, _)) = self;
        body.over::<V, _>([Half { is_bf16: span.dtypes[0] == DType::BF16 }; MAX_OPERANDS]);
    }
}

struct OverMixed<L>(L);

impl<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize> Vectorised
    for OverMixed<MapLoop<'_, M, f32, I, O, P>>
{
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let Self(body @ MapLoop(span, _)) = self;
        body.over::<V, _>(span.dtypes.map(Mixed));
    }
}

/// Made only from the span of a [`Loop`], whose caller vouches for it.
struct RowLoop<'a, M, T, const I: usize, const P: usize>(&'a Span<T>, PhantomData<M>);

impl<M: RowMap<I, P>, T: Copy, const I: usize, const P: usize> RowLoop<'_, M, T, I, P> {
    #[inline(always)]
    fn over<V: Vector<Element = T>>(self) {
        let span = self.0;
        let options = splat_options::<V, P>(span);
        for row in 0..span.rows {
            // Every index is a constant, so the compiler drops the operands that the formula doesn't have.
            let mut operands = span.operands;
            let mut next = span.operands;
            for i in 0..MAX_OPERANDS {
                // The columns' numbers take an input's place, and have no operand.
                let operand = if M::HAS_COLUMN_INDEX && i >= I { i - 1 } else { i };
                operands[i] = span.operands[operand].wrapping_add(row * span.row_strides[operand]);
                next[i] = operands[i].wrapping_add(span.row_strides[operand]);
            }
            let mut results = [std::ptr::null_mut(); MAX_ROW_RESULTS];
            for from_end in 0..MAX_ROW_RESULTS {
                let operand = span.operand_count.wrapping_sub(1 + from_end) % MAX_OPERANDS;
                results[from_end] = span.operands[operand].wrapping_add(row * span.row_strides[operand]);
            }
            let columns = span.columns;
            M::apply(
                &mut CpuRow::<V, I> { operands, next, results, columns, has_column_index: M::HAS_COLUMN_INDEX },
                options,
            );
        }
    }
}

impl<M: RowMap<I, P>, const I: usize, const P: usize> Vectorised for RowLoop<'_, M, f32, I, P> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        self.over::<V>();
    }
}

/// Made only from the span of a [`Loop`], whose caller vouches for it.
struct ShortRowsLoop<'a, M, const I: usize, const P: usize>(&'a Span<f32>, PhantomData<M>);

impl<M: RowMap<I, P>, const I: usize, const P: usize> Vectorised for ShortRowsLoop<'_, M, I, P> {
    #[inline(always)]
    fn run<V: F32Vector>(self) {
        let span = *self.0;
        let options = splat_options::<V, P>(&span);
        for first in (0..span.rows).step_by(V::LANES) {
            let mut rows = LaneRows::<V, I> {
                operands: &span.operands[..span.operand_count],
                strides: &span.row_strides,
                columns: span.columns,
                first,
                count: V::LANES.min(span.rows - first),
                inputs: I - usize::from(M::HAS_COLUMN_INDEX),
                first_input: 0,
                vector: PhantomData,
            };
            M::apply(&mut rows, options);
        }
    }
}
