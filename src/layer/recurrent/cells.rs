//! One step of a recurrent layer, for a loop of the caller's own.

use candle_core::{Result, Tensor, bail};

use super::call::Call;
use super::declare::with_stack;
use super::gru::GRUOptions;
use super::lstm::LSTMOptions;
use super::plan::{Plan, check_options};
use super::rnn::{RNNNonlinearity, RNNOptions};
use super::stack::Stack;
use super::state::{LSTMState, State};
use crate::config::options;
use crate::ops::{CellState, reshape, unfit};

/// Declares a cell and its options. Each `$field` is one of the options of its `$layer` too.
macro_rules! cell {
    (
        $name:ident($options:ident), $layer:ident($layer_options:ident), $state:ident
        $(, $(#[$doc:meta])* $field:ident: $type:ty = $default:expr)?
    ) => {
        options! {
            #[doc = concat!("The options of [`", stringify!($name), "`].")]
            #[derive(Copy)]
            $options(
                /// The last size of the input.
                input_size: usize,
                /// The last size of the state.
                hidden_size: usize,
            ) {
                /// Whether there are biases.
                bias: bool = true,
                $($(#[$doc])* $field: $type = $default,)?
            }
            check { check_options(input_size, hidden_size, 1, 0.0)?; }
        }

        impl $options {
            fn plan(&self) -> Plan {
                let layer = $layer_options::new(self.input_size, self.hidden_size).bias(self.bias);
                Plan { is_cell: true, ..layer$(.$field(self.$field))?.plan() }
            }
        }

        with_stack! {
            #[doc = concat!("One step of [`", stringify!($layer), "`](crate::", stringify!($layer), ").")]
            /// The layer is faster wherever the whole sequence is known beforehand.
            $name($options) {}
        }

        impl $name {
            /// The next state, from `state` or from zeros. The input is `(batch, input_size)` and the state's tensors
            /// are `(batch, hidden_size)`, or all lack the batch.
            pub fn forward(&self, x: &Tensor, state: Option<&$state>) -> Result<$state> {
                step(stringify!($name), &self.stack, self.options.plan(), x, state.map(State::to_cell))
                    .map(State::from_cell)
            }
        }
    };
}

cell!(
    RNNCell(RNNCellOptions),
    RNN(RNNOptions),
    Tensor,
    /// What the step ends in.
    nonlinearity: RNNNonlinearity = RNNNonlinearity::Tanh
);
cell!(LSTMCell(LSTMCellOptions), LSTM(LSTMOptions), LSTMState);
cell!(GRUCell(GRUCellOptions), GRU(GRUOptions), Tensor);

fn step(name: &str, stack: &Stack, plan: Plan, x: &Tensor, state: Option<CellState>) -> Result<CellState> {
    let Some(batch) = x.dims().strip_suffix(&[plan.input_size]).filter(|batch| batch.len() <= 1) else {
        return Err(unfit(name, x, format_args!("it must be (batch, {0}) or ({0})", plan.input_size)));
    };
    let state_shape = [batch, &[plan.hidden_size]].concat();
    let as_one_slice = |tensor: &Tensor| reshape(tensor, [&[1], tensor.dims()].concat());
    let checked = |state: &Tensor| {
        if state.dims() != state_shape {
            bail!("{name}: the state must have shape {state_shape:?}, but has {:?}", state.dims())
        }
        as_one_slice(state)
    };
    let state = state.map(|state| state.map(checked)).transpose()?;
    let (_, last) = stack.forward(Call { plan, x: &as_one_slice(x)?, state, lengths: None }, false)?;
    last.map(|state| reshape(state, &state_shape[..]))
}
