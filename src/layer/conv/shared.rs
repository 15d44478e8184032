//! What plain and transposed convolutions share.

use candle_core::{Result, Tensor, bail};

use crate::backend::MAX_EXTENT;
use crate::config::{Checked, require};
use crate::tensor::{check_same_device, check_same_dtype};

/// The weight's first two sizes and its kernel's. Those that it lacks are 0, which the forward pass refuses.
pub fn split_weight<const D: usize>(weight: &Tensor) -> ([usize; 2], [usize; D]) {
    let size = |dim: usize| weight.dims().get(dim).copied().unwrap_or(0);
    ([size(0), size(1)], std::array::from_fn(|axis| size(2 + axis)))
}

pub fn check_channels(in_channels: usize, out_channels: usize, groups: usize) -> Checked {
    let splits = |channels: usize| channels > 0 && channels.is_multiple_of(groups);
    require!(splits(in_channels), in_channels, "a positive multiple of groups ({groups})");
    require!(splits(out_channels), out_channels, "a positive multiple of groups ({groups})");
    Ok(())
}

/// Checks all but the number of the input's channels. `out_channels` takes the weight's first two sizes, and `groups`.
pub fn check_parameters(
    name: &str,
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    groups: usize,
    out_channels: fn(usize, usize, usize) -> usize,
) -> Result<()> {
    let dims = weight.dims();
    if dims.len() != x.rank() || !dims.iter().all(|size| (1..=MAX_EXTENT).contains(size)) {
        bail!("{name}: the weight must have {} sizes from 1 to {MAX_EXTENT}, but has shape {dims:?}", x.rank())
    }
    if !dims[0].is_multiple_of(groups) {
        bail!("{name}: the first size of a weight of shape {dims:?} can't form {groups} groups")
    }
    let out_channels = out_channels(dims[0], dims[1], groups);
    if let Some(bias) = bias.filter(|bias| bias.dims() != [out_channels]) {
        bail!("{name}: out_channels is {out_channels}, but the bias has shape {:?}", bias.dims())
    }
    for parameter in std::iter::once(weight).chain(bias) {
        check_same_dtype(name, ("input", x), ("layer", parameter))?;
        check_same_device(name, ("input", x), ("layer", parameter))?;
    }
    Ok(())
}

/// Declares the layer. Its options have `weight_dims` and `apply`.
macro_rules! convolution {
    ($(#[$doc:meta])* $name:ident($options:ident) = $stem:literal) => {
        $(#[$doc])*
        ///
        /// Its output has its channels last in memory, as the [manual](crate::functional#channels-last) explains.
        #[derive(Clone, Debug)]
        pub struct $name<const D: usize> {
            options: $options<D>,
            weight: Tensor,
            bias: Option<Tensor>,
            mode: Mode,
        }

        impl<const D: usize> $options<D> {
            /// A new layer. It draws the weight and then the bias.
            pub fn build(&self, dtype: DType, device: &Device, generator: &mut Generator) -> Result<$name<D>> {
                let options = self.clone().checked(for_axes!($stem, D))?;
                let weight_scheme = self.init.clone().unwrap_or_else(Init::default_weight);
                let bias_scheme = self.bias_init.clone().unwrap_or_else(|| Init::default_bias(self.fan_in()));
                let weight = parameter(&weight_scheme, self.weight_dims(), dtype, device, generator)?;
                let bias = self.bias.then(|| parameter(&bias_scheme, self.out_channels, dtype, device, generator));
                Ok($name::around(options, weight, bias.transpose()?))
            }

            /// A layer around the `weight` and the `bias` of `builder`. It is the builder that starts any new ones, by
            /// default as PyTorch does.
            pub fn build_from(&self, builder: VarBuilder) -> Result<$name<D>> {
                let options = self.clone().checked(for_axes!($stem, D))?;
                let bound = (self.fan_in() as f64).sqrt().recip();
                let hint = candle_nn::Init::Uniform { lo: -bound, up: bound };
                let weight = builder.get_with_hints(self.weight_dims(), "weight", hint)?;
                let bias = self.bias.then(|| builder.get_with_hints(self.out_channels, "bias", hint));
                Ok($name::around(options, weight, bias.transpose()?))
            }

            fn fan_in(&self) -> usize {
                saturating_product(self.weight_dims().into_iter().skip(1))
            }

            fn parameter_count(&self) -> usize {
                saturating_product(self.weight_dims()).saturating_add(if self.bias { self.out_channels } else { 0 })
            }
        }

        impl<const D: usize> $name<D> {
            fn around(options: $options<D>, weight: Tensor, bias: Option<Tensor>) -> Self {
                crate::tensor::parameters::register(std::iter::once(&weight).chain(&bias));
                Self { options, weight, bias, mode: Mode::default() }
            }

            /// The options that build a layer like this one.
            pub fn options(&self) -> &$options<D> {
                &self.options
            }

            /// The weight.
            pub fn weight(&self) -> &Tensor {
                &self.weight
            }

            /// The bias, if there is one.
            pub fn bias(&self) -> Option<&Tensor> {
                self.bias.as_ref()
            }
        }

        impl<const D: usize> Module for $name<D> {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                self.options.check().map_err(|error| error.of(self.name()))?;
                self.options.apply(x, &self.weight, self.bias())
            }
        }

        impl<const D: usize> Layer for $name<D> {
            stored_mode!();
            crate::impl_layer!(@members weight: Parameter, bias: Parameter,);

            fn name(&self) -> String {
                for_axes!($stem, D).into()
            }

            fn own_settings(&self) -> String {
                $options { init: None, bias_init: None, ..self.options }.describe()
            }

            fn reset_own(&mut self, generator: &mut Generator) -> Result<()> {
                let $options { init, bias_init, .. } = &self.options;
                fill_like_linear((&self.weight, init.as_ref()), (self.bias(), bias_init.as_ref()), generator)
            }
        }

        display_as_layer!($name<D>, const D);
    };
}
pub(super) use convolution;
