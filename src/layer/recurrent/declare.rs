//! What an LSTM and a GRU have alike.

/// Declares the layer, for options that have a `plan`. The caller adds `forward_with_state_t`.
macro_rules! recurrent_layer {
    ($(#[$doc:meta])* $name:ident($options:ident)) => {
        $(#[$doc])*
        ///
        /// Inputs are `(length, batch, input_size)`, `(batch, length, input_size)` with `batch_first`, or
        /// `(length, input_size)`. In the output, the last dimension holds each direction's hidden state.
        #[derive(Clone, Debug)]
        pub struct $name {
            options: $options,
            stack: $crate::layer::recurrent::stack::Stack,
            mode: $crate::tree::Mode,
        }

        const _: () = {
            use candle_core::{DType, Device, ModuleT, Result, Tensor};
            use $crate::config::Options;
            use $crate::layer::outline::{Dims, Fitted, Outline};
            use $crate::layer::recurrent::stack::Stack;
            use $crate::random::{Generator, Stream};
            use $crate::tree::{Layer, Mode};

            impl $options {
                /// A new layer, with every parameter drawn from `U(−1/√hidden_size, 1/√hidden_size)`.
                pub fn build(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Result<$name> {
                    let options = self.checked(stringify!($name))?;
                    Ok($name { options, stack: Stack::new(&self.plan(), dtype, device, generator)?, mode: Mode::default() })
                }

                /// A layer around the tensors of `builder`. Its dropout has a seed from the system.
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

                /// The output, from a state of zeros, in the mode that [`train`](Layer::train) or [`eval`](Layer::eval)
                /// stored.
                pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
                    self.forward_t(x, self.mode.is_training())
                }
            }

            impl ModuleT for $name {
                fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
                    Ok(self.forward_with_state_t(x, None, train)?.0)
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

                fn stream(&self) -> Option<&Stream> {
                    Some(&self.stack.stream)
                }

                fn stream_mut(&mut self) -> Option<&mut Stream> {
                    Some(&mut self.stack.stream)
                }
            }

            $crate::tree::display_as_layer!($name);

            impl Outline for $options {
                fn stored_elements(&self) -> usize {
                    self.plan().stored_elements()
                }

                fn recurrent_layers(&self) -> usize {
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
