//! The innermost loops: the only CPU code that is compiled again for each formula.

use std::marker::PhantomData;

use super::simd::{InstructionSet, MAX_LANES, SingleVector, Vector, Vectorised};
use crate::kernel::program::{MAX_OPERANDS, MAX_OPTIONS, Map, Row, RowMap};

/// Rows of contiguous operands, which a loop can run over as they are.
///
/// An elementwise loop takes one row, whose length is a multiple of [`MAX_LANES`]. Its draws follow its outputs.
#[derive(Clone, Copy)]
pub struct Span<T> {
    pub instructions: InstructionSet,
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
    pub single: Loop<f32>,
    pub double: Loop<f64>,
    /// Takes a span whose operands all point to bf16 values.
    pub bf16: Option<Loop<f32>>,
}

impl Loops {
    pub const fn map<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize>() -> Self {
        Self {
            single: |span| span.instructions.run(MapLoop::<M, _, I, O, P>(span, PhantomData)),
            double: |span| MapLoop::<M, _, I, O, P>(span, PhantomData).over::<f64, Plain>(),
            bf16: None,
        }
    }

    pub const fn with_bf16<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize>(mut self) -> Self {
        if !M::RANDOM {
            self.bf16 = Some(|span| span.instructions.run(Bf16(MapLoop::<M, _, I, O, P>(span, PhantomData))));
        }
        self
    }

    pub const fn rows<M: RowMap<I, P>, const I: usize, const P: usize>() -> Self {
        Self {
            single: |span| span.instructions.run(RowLoop::<M, _, I, P>(span, PhantomData)),
            double: |span| RowLoop::<M, _, I, P>(span, PhantomData).over::<f64>(),
            bf16: None,
        }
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

/// How elements are stored. The methods are as safe as [`Vector::load`] and [`Vector::store`].
trait Format<V: Vector> {
    unsafe fn load(start: *const V::Element, index: usize) -> V;
    unsafe fn store(start: *mut V::Element, index: usize, value: V);
}

struct Plain;

impl<V: Vector> Format<V> for Plain {
    #[inline(always)]
    unsafe fn load(start: *const V::Element, index: usize) -> V {
        // SAFETY: passed on to the caller.
        unsafe { V::load(start.add(index)) }
    }

    #[inline(always)]
    unsafe fn store(start: *mut V::Element, index: usize, value: V) {
        // SAFETY: passed on to the caller.
        unsafe { value.store(start.add(index)) }
    }
}

struct Bf16<L>(L);

impl<V: SingleVector, L> Format<V> for Bf16<L> {
    #[inline(always)]
    unsafe fn load(start: *const f32, index: usize) -> V {
        // SAFETY: passed on to the caller.
        unsafe { V::load_bf16(start.cast::<u16>().add(index)) }
    }

    #[inline(always)]
    unsafe fn store(start: *mut f32, index: usize, value: V) {
        // SAFETY: passed on to the caller.
        unsafe { value.store_bf16(start.cast::<u16>().add(index)) }
    }
}

/// Made only from the span of a [`Loop`], whose caller vouches for it.
struct MapLoop<'a, M, T, const I: usize, const O: usize, const P: usize>(&'a Span<T>, PhantomData<M>);

impl<M: Map<I, O, P>, T: Copy, const I: usize, const O: usize, const P: usize> MapLoop<'_, M, T, I, O, P> {
    #[inline(always)]
    fn over<V: Vector<Element = T>, F: Format<V>>(self) {
        let Span { operands, columns, .. } = *self.0;
        let mut options = splat_options::<V, P>(self.0);
        let mut index = 0;
        while index < columns {
            // SAFETY: `LANES` divides `columns`, and the span is in bounds.
            unsafe {
                let mut inputs = [V::from(0.0); I];
                for i in 0..I {
                    inputs[i] = F::load(operands[i], index);
                }
                if M::RANDOM
                    && let Some(draw) = options.last_mut()
                {
                    *draw = F::load(operands[I + O], index);
                }
                let outputs = M::apply(inputs, options);
                for o in 0..O {
                    F::store(operands[I + o], index, outputs[o]);
                }
            }
            index += V::LANES;
        }
    }
}

impl<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize> Vectorised for MapLoop<'_, M, f32, I, O, P> {
    #[inline(always)]
    fn run<V: SingleVector>(self) {
        self.over::<V, Plain>();
    }
}

impl<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize> Vectorised
    for Bf16<MapLoop<'_, M, f32, I, O, P>>
{
    #[inline(always)]
    fn run<V: SingleVector>(self) {
        self.0.over::<V, Self>();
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
            let mut operands = span.operands;
            for i in 0..MAX_OPERANDS {
                operands[i] = operands[i].wrapping_add(row * span.row_strides[i]);
            }
            let result = operands[span.operand_count - 1];
            M::apply(&mut CpuRow::<V, I> { operands, result, columns: span.columns }, options);
        }
    }
}

impl<M: RowMap<I, P>, const I: usize, const P: usize> Vectorised for RowLoop<'_, M, f32, I, P> {
    #[inline(always)]
    fn run<V: SingleVector>(self) {
        self.over::<V>();
    }
}

struct CpuRow<V: Vector, const I: usize> {
    operands: [*mut V::Element; MAX_OPERANDS],
    result: *mut V::Element,
    columns: usize,
}

/// A vector's worth of a row: `count` elements from `start` on.
#[derive(Clone, Copy)]
struct Lanes {
    start: usize,
    count: usize,
}

impl<V: Vector, const I: usize> CpuRow<V, I> {
    #[inline(always)]
    fn load(&self, operand: usize, Lanes { start, count }: Lanes) -> V {
        // SAFETY: the lanes lie within the row, and the buffer holds any vector.
        unsafe {
            let from = self.operands[operand].add(start);
            if count == V::LANES {
                return V::load(from);
            }
            let mut padded = [V::Element::default(); MAX_LANES];
            from.copy_to_nonoverlapping(padded.as_mut_ptr(), count);
            V::load(padded.as_ptr())
        }
    }

    #[inline(always)]
    fn store(&self, operand: usize, Lanes { start, count }: Lanes, value: V) {
        // SAFETY: the lanes lie within the row, and `count` is at most the vector's length.
        unsafe { self.operands[operand].add(start).copy_from_nonoverlapping((&raw const value).cast(), count) }
    }

    #[inline(always)]
    fn inputs(&self, lanes: Lanes) -> [V; I] {
        let mut inputs = [V::from(0.0); I];
        for i in 0..I {
            inputs[i] = self.load(i, lanes);
        }
        inputs
    }

    /// Visits `start..end`. The visitor is inlined twice, so whole vectors pay nothing for the last, partial one.
    #[inline(always)]
    fn each(&self, mut start: usize, end: usize, mut visit: impl FnMut(Lanes)) {
        while start + V::LANES <= end {
            visit(Lanes { start, count: V::LANES });
            start += V::LANES;
        }
        if start < end {
            visit(Lanes { start, count: (end - start).min(V::LANES - 1) });
        }
    }

    /// Sums in blocks, which keeps the rounding error of a long row small.
    #[inline(always)]
    fn sum_with<const K: usize>(&self, terms: impl Fn(Lanes) -> [V; K]) -> [V; K] {
        let block = 32 * V::LANES;
        let mut totals = [V::from(0.0); K];
        for start in (0..self.columns).step_by(block) {
            let mut sums = [V::from(0.0); K];
            self.each(
                start,
                self.columns.min(start + block),
                #[inline(always)]
                |lanes| {
                    let terms = terms(lanes);
                    for k in 0..K {
                        sums[k] = sums[k] + padded(terms[k], lanes, 0.0);
                    }
                },
            );
            for k in 0..K {
                totals[k] = totals[k] + sums[k];
            }
        }
        for total in &mut totals {
            *total = total.lane_sum();
        }
        totals
    }
}

#[inline(always)]
fn padded<V: Vector>(value: V, lanes: Lanes, padding: f64) -> V {
    if lanes.count == V::LANES { value } else { value.keep_first(lanes.count, padding) }
}

impl<V: Vector, const I: usize> Row<V, I> for CpuRow<V, I> {
    #[inline(always)]
    fn length(&self) -> V {
        V::from(self.columns as f64)
    }

    #[inline(always)]
    fn max(&mut self, term: impl Fn([V; I]) -> V) -> V {
        let mut max = V::from(f64::NEG_INFINITY);
        self.each(
            0,
            self.columns,
            #[inline(always)]
            |lanes| {
                max = max.max(padded(term(self.inputs(lanes)), lanes, f64::NEG_INFINITY));
            },
        );
        max.lane_max()
    }

    #[inline(always)]
    fn sums<const K: usize>(&mut self, terms: impl Fn([V; I]) -> [V; K]) -> [V; K] {
        self.sum_with(
            #[inline(always)]
            |lanes| terms(self.inputs(lanes)),
        )
    }

    #[inline(always)]
    fn sum_and_keep(&mut self, term: impl Fn([V; I]) -> V) -> V {
        let [sum] = self.sum_with(
            #[inline(always)]
            |lanes| {
                let term = term(self.inputs(lanes));
                self.store(I, lanes, term);
                [term]
            },
        );
        self.operands[0] = self.operands[I];
        sum
    }

    #[inline(always)]
    fn write<const O: usize, const C: usize>(&mut self, values: impl Fn([V; I]) -> ([V; O], [V; C])) {
        self.each(
            0,
            self.columns,
            #[inline(always)]
            |lanes| {
                let (outputs, terms) = values(self.inputs(lanes));
                for o in 0..O {
                    self.store(I + o, lanes, outputs[o]);
                }
                for c in 0..C {
                    self.store(I + O + c, lanes, self.load(I + O + c, lanes) + terms[c]);
                }
            },
        );
    }

    #[inline(always)]
    fn finish(&mut self, result: V) {
        // SAFETY: a formula that calls this is launched with row results as its last operand.
        unsafe { self.result.write(result.first()) }
    }
}
