//! What a kernel reads and writes. It is found from the formula itself, so it can't be declared wrongly.

use candle_core::{DType, Error, Result, bail};

use super::geometry::{Operand, Role};
use crate::formula::{MAX_ROW_RESULTS, Map, Row, RowMap};
use crate::tensor::check_float;

/// The most inputs and outputs of one kernel, together. Draws and the columns' numbers count as one.
pub const MAX_OPERANDS: usize = 16;
/// The most options of one kernel.
pub const MAX_OPTIONS: usize = 12;

#[derive(Clone, Copy, Default)]
pub struct Signature {
    pub by_rows: bool,
    /// Whether each element gets a uniform draw as its last option.
    pub random: bool,
    pub is_identity: bool,
    /// Whether the first output holds other values for a while, so that it can't be an input too.
    pub output_is_scratch: bool,
    has_column_index: bool,
    inputs: usize,
    integer_inputs: &'static [usize],
    outputs: usize,
    column_sums: usize,
    row_results: usize,
    /// The options that the launch gives, which leaves out a draw.
    options: usize,
    /// The passes that write outputs.
    writes: usize,
    /// The calls that write row results.
    finishes: usize,
}

impl Signature {
    pub fn of_map<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize>() -> Self {
        Self {
            random: M::RANDOM,
            is_identity: M::IS_IDENTITY,
            inputs: I,
            integer_inputs: M::INTEGER_INPUTS,
            outputs: O,
            options: P.saturating_sub(M::RANDOM.into()),
            writes: 1,
            ..Self::default()
        }
    }

    /// Runs the formula over a row that only counts its passes. A formula can't branch on a value, so it makes the
    /// same passes over every row.
    pub fn of_rows<M: RowMap<I, P>, const I: usize, const P: usize>() -> Self {
        let has_column_index = M::HAS_COLUMN_INDEX;
        let inputs = I - usize::from(has_column_index);
        let mut signature = Self {
            by_rows: true,
            has_column_index,
            inputs,
            integer_inputs: M::INTEGER_INPUTS,
            options: P,
            ..Self::default()
        };
        M::apply(&mut signature, [1.0; P]);
        signature
    }

    /// Whether this maps that many inputs of floats, and options, to one output, with no draws.
    pub fn is_plain_map(&self, inputs: usize, options: usize) -> bool {
        let is_plain = !self.by_rows && !self.random && self.integer_inputs.is_empty();
        is_plain && [self.inputs, self.options, self.outputs] == [inputs, options, 1]
    }

    /// Refuses operands that the kernel would read past, leave unwritten, or take for another type. They must be sorted
    /// by role.
    pub fn check(&self, name: &str, operands: &[Operand], options: usize) -> Result<()> {
        // The four roles, and then the options.
        let mut given = [0, 0, 0, 0, options];
        for operand in operands {
            given[operand.role as usize] += 1;
        }
        let wanted = [self.inputs, self.outputs, self.column_sums, self.row_results, self.options];
        if given != wanted {
            return Err(wrong_count(name, wanted, given));
        }
        if operands.len() + usize::from(self.random || self.has_column_index) > MAX_OPERANDS {
            bail!("{name}: a kernel takes at most {MAX_OPERANDS} operands")
        }
        if self.writes > 1 || self.finishes > 1 || (self.output_is_scratch && self.outputs == 0) {
            bail!("{name}: a row formula writes at most once, and needs an output to keep terms in")
        }

        for (index, operand) in operands.iter().enumerate() {
            let Operand { role, dtype, .. } = *operand;
            if role != Role::Input || !self.integer_inputs.contains(&index) {
                check_float(name, dtype)?;
            } else if !dtype.is_int() {
                bail!("{name}: input {index} must hold integers, but has dtype {}", dtype.as_str())
            }
            if role == Role::ColumnSums && dtype != DType::F64 && operands.iter().any(|other| other.dtype == DType::F64)
            {
                bail!("{name}: column sums must have the dtype that the kernel computes in")
            }
        }
        Ok(())
    }
}

#[cold]
fn wrong_count(name: &str, wanted: [usize; 5], given: [usize; 5]) -> Error {
    let kind = (0..5).find(|&kind| wanted[kind] != given[kind]).unwrap_or_default();
    let things = ["inputs", "outputs", "column sums", "row results", "options"][kind];
    Error::msg(format!("{name}: the kernel takes {} {things}, but was launched with {}", wanted[kind], given[kind]))
}

impl<const I: usize> Row<f64, I> for Signature {
    fn length(&self) -> f64 {
        1.0
    }

    fn max(&mut self, _: impl Fn([f64; I]) -> f64) -> f64 {
        1.0
    }

    fn sums<const K: usize>(&mut self, _: impl Fn([f64; I]) -> [f64; K]) -> [f64; K] {
        [1.0; K]
    }

    fn sum_and_keep(&mut self, _: impl Fn([f64; I]) -> f64) -> f64 {
        self.output_is_scratch = true;
        1.0
    }

    fn write<const O: usize, const C: usize>(&mut self, _: impl Fn([f64; I]) -> ([f64; O], [f64; C])) {
        self.outputs = O;
        self.column_sums = C;
        self.writes += 1;
    }

    fn finish<const K: usize>(&mut self, _: [f64; K]) {
        const { assert!(K <= MAX_ROW_RESULTS, "a formula gives at most 4 results for a row") };
        self.row_results = K;
        self.finishes += 1;
    }
}
