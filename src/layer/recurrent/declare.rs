//! What the three recurrent layers have alike, and their cells.

/// Declares a struct around a `Stack`, for options that have a `plan`.
macro_rules! with_stack {
    ($(#[$doc:meta])* $name:ident($options:ident) { $($layer_methods:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            options: $options,
            stack: super::stack::Stack,
            mode: $crate::tree::Mode,
        }

        const _: () = {
            use candle_core::{DType, Device, Result};
            use $crate::config::Options;
            use $crate::random::Generator;
            use $crate::tree::{Layer, Mode};

            use super::stack::Stack;

            impl $options {
                /// A new layer, with every parameter drawn from `U(−1/√hidden_size, 1/√hidden_size)`.
                pub fn build(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Result<$name> {
                    let options = self.checked(stringify!($name))?;
                    let stack = Stack::new(&self.plan(), dtype, device, generator)?;
                    Ok($name { options, stack, mode: Mode::default() })
                }

                /// A layer around the tensors of `builder`. Any dropout has a seed from the system.
                pub fn build_from(&self, builder: candle_nn::VarBuilder) -> Result<$name> {
                    let options = self.checked(stringify!($name))?;
                    Ok($name { options, stack: Stack::from_builder(&self.plan(), &builder)?, mode: Mode::default() })
                }
            }

            impl $name {
                /// The options.
                pub fn options(&self) -> &$options {
                    &self.options
                }
            }

            impl Layer for $name {
                $crate::tree::stored_mode!();
                $crate::impl_layer!(@members stack: Parameter,);

                fn own_settings(&self) -> String {
                    self.options.describe()
                }

                fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
                    self.stack.reset(&self.options.plan(), generator)
                }

                $($layer_methods)*
            }

            $crate::tree::display_as_layer!($name);
        };
    };
}
pub(super) use with_stack;

/// Declares a layer over whole sequences, and its function.
macro_rules! recurrent_layer {
    ($(#[$doc:meta])* $name:ident($options:ident), $function:ident, $state:ident) => {
        super::declare::with_stack! {
            $(#[$doc])*
            ///
            /// Inputs are `(length, batch, input_size)`, `(batch, length, input_size)` with `batch_first`, or
            /// `(length, input_size)`. In the output, the last dimension holds each direction's hidden state. The
            /// tensors of a state are `(layers · directions, batch, size)`, without the batch if the input has none.
            $name($options) {
                fn stream(&self) -> Option<&$crate::random::Stream> {
                    Some(&self.stack.stream)
                }

                fn stream_mut(&mut self) -> Option<&mut $crate::random::Stream> {
                    Some(&mut self.stack.stream)
                }
            }
        }

        #[doc = concat!("One call of [`", stringify!($name), "`] with no dropout.")]
        /// The `parameters` are in the order in which the layer lists them.
        pub fn $function(
            x: &Tensor,
            state: Option<&$state>,
            parameters: &[Tensor],
            options: $options,
        ) -> Result<(Tensor, $state)> {
            let plan = $crate::config::Options::checked(options, stringify!($function))?.plan();
            let call = super::call::Call { plan, x, state: state.map(super::state::State::to_cell), lengths: None };
            let (output, last) = call.run_without_dropout(parameters)?;
            Ok((output, super::state::State::from_cell(last)))
        }

        const _: () = {
            use candle_core::ModuleT;
            use $crate::layer::outline::{Dims, Fitted, Outline};

            use super::call::Call;
            use super::state::State;

            impl $name {
                /// The output, from a state of zeros, in the mode that [`train`](crate::Layer::train) or
                /// [`eval`](crate::Layer::eval) stored.
                pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
                    self.forward_t(x, self.mode.is_training())
                }

                /// The output and the last state, from `state` or from zeros, in the stored mode.
                pub fn forward_with_state(&self, x: &Tensor, state: Option<&$state>) -> Result<(Tensor, $state)> {
                    self.run(x, None, state, self.mode.is_training())
                }

                /// [`forward_with_state`](Self::forward_with_state) in the given mode.
                pub fn forward_with_state_t(
                    &self,
                    x: &Tensor,
                    state: Option<&$state>,
                    train: bool,
                ) -> Result<(Tensor, $state)> {
                    self.run(x, None, state, train)
                }

                /// [`forward_with_state`](Self::forward_with_state) for a padded batch, with the results of PyTorch's
                /// packed sequences. The `lengths` are at least 1, in any order.
                ///
                /// The padding is never read, and is zeros in the output. Each sequence's last state is that at its
                /// own end, where its backward direction also begins.
                pub fn forward_with_lengths(
                    &self,
                    x: &Tensor,
                    lengths: &[usize],
                    state: Option<&$state>,
                ) -> Result<(Tensor, $state)> {
                    self.run(x, Some(lengths), state, self.mode.is_training())
                }

                /// [`forward_with_lengths`](Self::forward_with_lengths) in the given mode.
                pub fn forward_with_lengths_t(
                    &self,
                    x: &Tensor,
                    lengths: &[usize],
                    state: Option<&$state>,
                    train: bool,
                ) -> Result<(Tensor, $state)> {
                    self.run(x, Some(lengths), state, train)
                }

                fn run(
                    &self,
                    x: &Tensor,
                    lengths: Option<&[usize]>,
                    state: Option<&$state>,
                    train: bool,
                ) -> Result<(Tensor, $state)> {
                    let call = Call { plan: self.options.plan(), x, state: state.map(State::to_cell), lengths };
                    let (output, last) = self.stack.forward(call, train)?;
                    Ok((output, State::from_cell(last)))
                }
            }

            impl ModuleT for $name {
                fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
                    Ok(self.run(x, None, None, train)?.0)
                }
            }

            impl Outline for $options {
                fn stored_elements(&self) -> usize {
                    self.plan().stored_elements()
                }

                fn stacked_layers(&self) -> usize {
                    self.num_layers
                }

                fn ranks(&self) -> std::ops::RangeInclusive<usize> {
                    2..=3
                }

                fn output_dims(&self, dims: Dims) -> Fitted<Dims> {
                    self.plan().output_dims(dims)
                }
            }
        };
    };
}
pub(super) use recurrent_layer;
