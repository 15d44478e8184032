//! What a kernel reads and writes. It is found from the formula itself, so it can't be declared wrongly.

use candle_core::{DType, Result, bail};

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
    /// Whether the first output holds other values for a while, so that it can't be an input too.
    pub parks_in_output: bool,
    /// The passes that sum along the row.
    pub sum_passes: usize,
    numbers_columns: bool,
    inputs: usize,
    integer_inputs: &'static [usize],
    outputs: usize,
    column_sums: usize,
    row_results: usize,
    /// Those that the launch gives.
    options: usize,
    /// The passes that write outputs.
    writes: usize,
}

impl Signature {
    pub fn of_map<M: Map<I, O, P>, const I: usize, const O: usize, const P: usize>() -> Self {
        Self {
            random: M::RANDOM,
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
        let numbers_columns = M::NUMBERS_COLUMNS;
        let inputs = I - usize::from(numbers_columns);
        let mut signature = Self {
            by_rows: true,
            numbers_columns,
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

    /// Refuses operands that the kernel would read past, leave unwritten, or take for another type.
    pub fn check(&self, name: &str, operands: &[Operand], options: usize) -> Result<()> {
        let with_role = |role| operands.iter().filter(move |operand| operand.role == role);
        let counts = [
            ("inputs", self.inputs, with_role(Role::Input).count()),
            ("outputs", self.outputs, with_role(Role::Output).count()),
            ("column sums", self.column_sums, with_role(Role::ColumnSums).count()),
            ("row results", self.row_results, with_role(Role::RowResult).count()),
            ("options", self.options, options),
        ];
        for (things, wanted, given) in counts {
            if wanted != given {
                bail!("{name}: the kernel takes {wanted} {things}, but was launched with {given}")
            }
        }
        if operands.len() + usize::from(self.random || self.numbers_columns) > MAX_OPERANDS {
            bail!("{name}: a kernel takes at most {MAX_OPERANDS} operands")
        }
        if self.writes > 1 || (self.parks_in_output && self.outputs == 0) {
            bail!("{name}: a row formula writes at most once, and needs an output to keep terms in")
        }

        for (index, input) in with_role(Role::Input).enumerate() {
            if !self.integer_inputs.contains(&index) {
                check_float(name, input.dtype)?;
            } else if !input.dtype.is_int() {
                bail!("{name}: input {index} must hold integers, but has dtype {}", input.dtype.as_str())
            }
        }
        let in_f64 = operands.iter().any(|operand| operand.dtype == DType::F64);
        if with_role(Role::ColumnSums).any(|sums| (sums.dtype == DType::F64) != in_f64) {
            bail!("{name}: column sums must have the dtype that the kernel computes in")
        }
        let mut written = operands.iter().filter(|operand| operand.role != Role::Input);
        written.try_for_each(|operand| check_float(name, operand.dtype))
    }
}

impl<const I: usize> Row<f64, I> for Signature {
    fn length(&self) -> f64 {
        1.0
    }

    fn max(&mut self, _: impl Fn([f64; I]) -> f64) -> f64 {
        1.0
    }

    fn sums<const K: usize>(&mut self, _: impl Fn([f64; I]) -> [f64; K]) -> [f64; K] {
        self.sum_passes += 1;
        [1.0; K]
    }

    fn sum_and_keep(&mut self, _: impl Fn([f64; I]) -> f64) -> f64 {
        self.sum_passes += 1;
        self.parks_in_output = true;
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
    }
}
