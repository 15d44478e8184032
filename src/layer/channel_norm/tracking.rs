//! What BatchNorm and InstanceNorm share: both can track running statistics.

use candle_core::Tensor;

use crate::config::{options, require};
use crate::ops::Running;

options! {
    /// The options of [`functional::batch_norm`](crate::functional::batch_norm) and
    /// [`functional::instance_norm`](crate::functional::instance_norm).
    #[derive(Copy)]
    NormFuncOptions {
        /// Whether to use the input's own statistics even if there are running ones, and to move those in place.
        training: bool = false,
        /// How far they move toward the input's.
        momentum: f64 = 0.1,
        /// What is added to the variance.
        eps: f64 = 1e-5,
    }
    check { require!(eps >= 0.0, eps, "at least 0"); }
}

impl NormFuncOptions {
    pub(super) fn running<'a>(self, statistics: Option<(&'a Tensor, &'a Tensor)>) -> Option<Running<'a>> {
        let (mean, variance) = statistics?;
        Some(Running { mean, variance, batches: None, momentum: Some(self.momentum), is_updated: true })
    }
}

/// Declares the layer and its options. `$tracks` is the default of `affine` and of `track_running_stats`.
macro_rules! tracking_norm {
    (
        $(#[$doc:meta])* $name:ident $(<$axes:ident>)? ($options:ident) = $shown:expr, $tracks:literal,
        $(#[$momentum_doc:meta])* momentum
    ) => {
        options! {
            #[doc = concat!("The options of [`", stringify!($name), "`].")]
            #[derive(Copy)]
            $options$(<$axes>)?(
                /// The input's channels.
                num_features: usize,
            ) {
                /// What is added to the variance.
                eps: f64 = 1e-5,
                /// How far the running statistics move toward a batch's.
                $(#[$momentum_doc])*
                momentum: Option<f64> as impl Into<Option<f64>> = Some(0.1),
                /// Whether there are learnt parameters.
                affine: bool = $tracks,
                /// Whether there are running statistics, which evaluation uses in place of the input's own.
                track_running_stats: bool = $tracks,
                /// Whether the parameters include a bias.
                bias: bool = true,
            }
            check {
                require!(num_features > 0, num_features, "at least 1");
                require!(eps >= 0.0, eps, "at least 0");
            }
        }

        $(#[$doc])*
        ///
        /// Its tensors may be in f32 while the input is in f16 or bf16.
        #[derive(Clone, Debug)]
        pub struct $name$(<const $axes: usize>)? {
            options: $options$(<$axes>)?,
            tensors: Tensors,
            mode: Mode,
        }

        impl$(<const $axes: usize>)? $options$(<$axes>)? {
            /// A new layer, with a weight of ones and a bias of zeros. It draws nothing.
            pub fn build(&self, dtype: DType, device: &Device, _: &mut Generator) -> Result<$name$(<$axes>)?> {
                let name = $shown;
                let options = self.checked(name)?;
                Ok($name { options, tensors: self.tensor_spec().build(name, dtype, device)?, mode: Mode::default() })
            }

            /// A layer around the tensors of `builder`, which needn't have `num_batches_tracked`.
            pub fn build_from(&self, builder: VarBuilder) -> Result<$name$(<$axes>)?> {
                let options = self.checked($shown)?;
                Ok($name { options, tensors: self.tensor_spec().build_from(builder)?, mode: Mode::default() })
            }

            fn tensor_spec(&self) -> TensorSpec {
                let Self { num_features: channels, affine, bias, track_running_stats: statistics, .. } = *self;
                TensorSpec { channels, affine, bias, statistics }
            }

            /// As in PyTorch, a layer without tensors takes any number of channels.
            fn expect_features(&self, channels: &mut Option<usize>) -> Fitted<()> {
                if self.tensor_spec().elements() == 0 {
                    return Ok(());
                }
                expect_channels(channels, "num_features", self.num_features)
            }
        }

        impl$(<const $axes: usize>)? $name$(<$axes>)? {
            /// The options.
            pub fn options(&self) -> &$options$(<$axes>)? {
                &self.options
            }

            /// The weight, with `affine`.
            pub fn weight(&self) -> Option<&Tensor> {
                self.tensors.weight.as_ref()
            }

            /// The bias, if there is one.
            pub fn bias(&self) -> Option<&Tensor> {
                self.tensors.bias.as_ref()
            }

            /// The running mean, with `track_running_stats`. Training changes it in place.
            pub fn running_mean(&self) -> Option<&Tensor> {
                Some(&self.tensors.statistics.as_ref()?.mean)
            }

            /// The running unbiased variance, likewise.
            pub fn running_var(&self) -> Option<&Tensor> {
                Some(&self.tensors.statistics.as_ref()?.variance)
            }

            /// The count of batches, likewise: a scalar i64.
            pub fn num_batches_tracked(&self) -> Option<&Tensor> {
                Some(&self.tensors.statistics.as_ref()?.batches)
            }

            /// The forward pass in the mode that [`train`](Layer::train) or [`eval`](Layer::eval) stored.
            pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
                self.forward_t(x, self.mode.is_training())
            }
        }

        impl$(<const $axes: usize>)? Layer for $name$(<$axes>)? {
            stored_mode!();
            crate::impl_layer!(@members tensors: Parameter,);

            fn name(&self) -> String {
                $shown.into()
            }

            fn own_settings(&self) -> String {
                self.options.describe()
            }

            fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
                self.tensors.reset(generator)
            }

            fn set_borrows_statistics(&mut self, borrows: bool) {
                self.tensors.borrows_statistics = borrows;
            }
        }

        display_as_layer!($name$(<$axes>, const $axes)?);
    };
}
pub(super) use tracking_norm;
