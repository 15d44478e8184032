//! Reads and writes a table at the places that ids name.

use std::ops::{Add, Range};

use candle_core::{DType, Result};

use super::memory::{Buffers, CACHE_LINE, prefetch};
use super::strips::{Strided, Strips};
use super::threads;
use crate::backend::lines::job::{Access, LineJob, Table};

const ELEMENTS_IN_A_TASK: usize = 8192;
const PARALLEL_FROM: usize = 16384;
/// Threads that write strips this wide share no cache line.
const NARROWEST_STRIP: usize = 16;
const ROWS_AHEAD: usize = 8;
const PREFETCHED_BYTES: usize = 512;

pub fn run(job: &LineJob, access: Access, table: Table, buffers: &Buffers) -> Result<()> {
    let plan = Plan::new(job, access, table, buffers);
    match (access, job.dtype().size_in_bytes()) {
        (Access::Add, 4) => plan.run::<f32, Sum>(),
        (Access::Add, _) => plan.run::<f64, Sum>(),
        (Access::Read, 1) => plan.run::<u8, Read>(),
        (_, 2) => plan.copy::<u16>(access),
        (_, 4) => plan.copy::<u32>(access),
        _ => plan.copy::<u64>(access),
    }
}

/// An [`Access`] as a type, so that the loops are compiled for it.
trait Visit<T> {
    const WRITES_VALUES: bool = false;
    const IS_REVERSED: bool = false;

    /// # Safety
    /// Both must be valid, and no other thread may have what it writes.
    unsafe fn visit(value: *mut T, element: *mut T);
}

struct Read;

impl<T: Copy> Visit<T> for Read {
    const WRITES_VALUES: bool = true;

    #[inline(always)]
    unsafe fn visit(value: *mut T, element: *mut T) {
        // SAFETY: passed on to the caller.
        unsafe { value.write(*element) }
    }
}

struct Sum;

impl<T: Copy + Add<Output = T>> Visit<T> for Sum {
    #[inline(always)]
    unsafe fn visit(value: *mut T, element: *mut T) {
        // SAFETY: passed on to the caller.
        unsafe { *element = *element + *value }
    }
}

struct Replace;

impl<T: Copy> Visit<T> for Replace {
    #[inline(always)]
    unsafe fn visit(value: *mut T, element: *mut T) {
        // SAFETY: passed on to the caller.
        unsafe { *element = *value }
    }
}

struct Take;

impl<T: Default> Visit<T> for Take {
    const WRITES_VALUES: bool = true;
    const IS_REVERSED: bool = true;

    #[inline(always)]
    unsafe fn visit(value: *mut T, element: *mut T) {
        // SAFETY: passed on to the caller.
        unsafe { value.write(element.replace(T::default())) }
    }
}

/// A task is a strip of lines, and a part of its work.
struct Plan<'a> {
    name: &'static str,
    strips: Strips<'a>,
    table: Table,
    runs_across: bool,
    /// A read shares out the positions.
    position_parts: usize,
    /// A write of whole rows shares out the table, so that each element still gets its terms in order.
    table_parts: usize,
}

impl<'a> Plan<'a> {
    fn new(job: &'a LineJob, access: Access, table: Table, buffers: &'a Buffers) -> Self {
        let geometry = &job.geometry;
        let (neighbours, positions) = (geometry.rows_per_plane(), geometry.columns());
        let runs_across = job.runs_across() || geometry.operands[0].is_transposed();
        let names_rows = runs_across && geometry.operands[0].row_stride() == 0 && neighbours >= NARROWEST_STRIP;
        let width = match runs_across {
            true if names_rows => ELEMENTS_IN_A_TASK,
            true if !job.runs_across() => NARROWEST_STRIP,
            true => (ELEMENTS_IN_A_TASK / positions).next_multiple_of(NARROWEST_STRIP).max(4 * NARROWEST_STRIP),
            false => (ELEMENTS_IN_A_TASK / positions).max(1),
        };
        let strips = Strips { geometry, buffers, width: width.min(neighbours) };
        let position_parts =
            if access == Access::Read { (strips.width * positions).div_ceil(ELEMENTS_IN_A_TASK) } else { 1 };
        let shares_table = names_rows && matches!(access, Access::Add | Access::Replace);
        let is_large = geometry.rows() * positions >= PARALLEL_FROM;
        let table_parts = if shares_table && is_large { threads::count().div_ceil(strips.count()) } else { 1 };
        Self { name: job.name, strips, table, runs_across, position_parts, table_parts }
    }

    fn copy<T: Copy + Default>(&self, access: Access) -> Result<()> {
        match access {
            Access::Replace => self.run::<T, Replace>(),
            Access::Take => self.run::<T, Take>(),
            _ => self.run::<T, Read>(),
        }
    }

    fn run<T: Copy + Default, V: Visit<T>>(&self) -> Result<()> {
        match self.strips.geometry.operands[0].dtype {
            DType::U8 => self.run_with::<T, u8, V>(),
            DType::I16 => self.run_with::<T, i16, V>(),
            DType::U32 => self.run_with::<T, u32, V>(),
            DType::I32 => self.run_with::<T, i32, V>(),
            _ => self.run_with::<T, i64, V>(),
        }
    }

    fn run_with<T: Copy + Default, I: Copy + Into<i64>, V: Visit<T>>(&self) -> Result<()> {
        let geometry = self.strips.geometry;
        let parts = self.position_parts * self.table_parts;
        let is_large = geometry.rows() * geometry.columns() >= PARALLEL_FROM;
        threads::parallel_for(self.name, self.strips.count() * parts, is_large, &|tasks| {
            for task in tasks {
                let (first_line, lines) = self.strips.lines(task / parts);
                let strip = Strip::<T, I> {
                    ids: self.strips.operand(0, first_line),
                    values: self.strips.operand(1, first_line),
                    elements: self.strips.operand(2, first_line),
                    table: self.table,
                    owned: part(self.table.size, task % self.table_parts, self.table_parts),
                };
                let positions = part(geometry.columns(), task % self.position_parts, self.position_parts);
                // SAFETY: `Buffers` checked the bounds, and whatever is written belongs to one task.
                unsafe { strip.run::<V>(lines, positions, self.runs_across) };
            }
        })
    }
}

fn part(length: usize, index: usize, parts: usize) -> Range<usize> {
    let size = length.div_ceil(parts);
    length.min(index * size)..length.min((index + 1) * size)
}

struct Strip<T, I> {
    ids: Strided<I>,
    values: Strided<T>,
    /// The first of each line of the table.
    elements: Strided<T>,
    table: Table,
    /// The ids that this task serves.
    owned: Range<usize>,
}

/// The methods are as safe as [`Visit::visit`], for the lines and positions that they are given.
impl<T: Copy + Default, I: Copy + Into<i64>> Strip<T, I> {
    unsafe fn run<V: Visit<T>>(self, lines: usize, positions: Range<usize>, runs_across: bool) {
        let Range { start, end } = positions;
        let positions = positions.map(|position| if V::IS_REVERSED { start + end - 1 - position } else { position });
        let has_whole_rows = [self.ids.across, self.values.across, self.elements.across] == [0, 1, 1];
        // SAFETY: passed on to the caller.
        unsafe {
            if has_whole_rows {
                let mut later = positions.clone().skip(ROWS_AHEAD);
                for position in positions {
                    if let Some(position) = later.next() {
                        self.prefetch_row(lines, position);
                    }
                    self.row::<V>(lines, position);
                }
            } else if runs_across {
                positions.for_each(|position| (0..lines).for_each(|line| self.one::<V>(line, position)));
            } else if [self.ids.along, self.values.along, self.table.stride] == [1; 3] {
                // Strides that the compiler knows make a much shorter loop.
                let (ids, values) = (self.ids.with_unit_step(), self.values.with_unit_step());
                let unit = Self { ids, values, table: Table { stride: 1, ..self.table }, ..self };
                for line in 0..lines {
                    positions.clone().for_each(|position| unit.one::<V>(line, position));
                }
            } else {
                (0..lines).for_each(|line| positions.clone().for_each(|position| self.one::<V>(line, position)));
            }
        }
    }

    #[inline(always)]
    unsafe fn element(&self, line: usize, position: usize) -> Option<*mut T> {
        // SAFETY: passed on to the caller. A negative id becomes too large.
        let id = unsafe { *self.ids.at(line, position) }.into() as usize;
        let is_served =
            id.wrapping_sub(self.owned.start) < self.owned.end - self.owned.start && id != self.table.ignored;
        is_served.then(|| self.elements.at(line, 0).wrapping_add(id * self.table.stride))
    }

    #[inline(always)]
    unsafe fn one<V: Visit<T>>(&self, line: usize, position: usize) {
        let value = self.values.at(line, position);
        // SAFETY: passed on to the caller.
        unsafe {
            match self.element(line, position) {
                Some(element) => V::visit(value, element),
                None if V::WRITES_VALUES => value.write(T::default()),
                None => {}
            }
        }
    }

    /// The CPU can't foresee which row an id names, or which rows this task passes over. It does follow a long row.
    #[inline(always)]
    unsafe fn prefetch_row(&self, lines: usize, position: usize) {
        // SAFETY: passed on to the caller.
        let Some(elements) = (unsafe { self.element(0, position) }) else { return };
        for offset in (0..PREFETCHED_BYTES.min(lines * size_of::<T>())).step_by(CACHE_LINE) {
            prefetch(elements.wrapping_byte_add(offset));
            prefetch(self.values.at(0, position).wrapping_byte_add(offset));
        }
    }

    /// All lines have one id at this position, and lie side by side.
    #[inline(always)]
    unsafe fn row<V: Visit<T>>(&self, lines: usize, position: usize) {
        let values = self.values.at(0, position);
        // SAFETY: passed on to the caller.
        unsafe {
            match self.element(0, position) {
                Some(elements) => (0..lines).for_each(|line| V::visit(values.add(line), elements.add(line))),
                None if V::WRITES_VALUES => values.write_bytes(0, lines),
                None => {}
            }
        }
    }
}
