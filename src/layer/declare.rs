//! Macros for layers that exist in one, two and three dimensions, and for those that hold only options.

/// `for_axes!("conv", D)` is `"conv2d"` if `D` is 2.
macro_rules! for_axes {
    ($stem:literal, $axes:expr) => {
        match $axes {
            1 => concat!($stem, "1d"),
            2 => concat!($stem, "2d"),
            3 => concat!($stem, "3d"),
            _ => concat!($stem, "Nd"),
        }
    };
}
pub(super) use for_axes;

/// Names a generic type for one, two and three axes.
macro_rules! aliases {
    ($($generic:ident: $one:ident, $two:ident, $three:ident;)+) => {$(
        #[doc = concat!("[`", stringify!($generic), "`] over a length.")]
        pub type $one = $generic<1>;
        #[doc = concat!("[`", stringify!($generic), "`] over a height and a width.")]
        pub type $two = $generic<2>;
        #[doc = concat!("[`", stringify!($generic), "`] over a depth, a height and a width.")]
        pub type $three = $generic<3>;
    )+};
}
pub(super) use aliases;

/// Declares a function of tensors for one, two and three axes. Its last argument is its options.
macro_rules! functions {
    ($(#[$doc:meta])* $one:ident, $two:ident, $three:ident $arguments:tt, $options:ident) => {
        $crate::layer::declare::functions!(@one [$(#[$doc])*] $one $arguments $options<1>);
        $crate::layer::declare::functions!(@one [$(#[$doc])*] $two $arguments $options<2>);
        $crate::layer::declare::functions!(@one [$(#[$doc])*] $three $arguments $options<3>);
    };
    (@one [$(#[$doc:meta])*] $name:ident ($($argument:ident: $type:ty),+) $options:ty) => {
        $(#[$doc])*
        pub fn $name($($argument: $type,)+ options: $options) -> candle_core::Result<candle_core::Tensor> {
            $crate::config::Options::checked(options, stringify!($name))?.apply($($argument),+)
        }
    };
}
pub(super) use functions;

/// Declares a layer whose forward pass is its options' `apply`. One that is generic gives the stem of its name.
macro_rules! stateless {
    ($(#[$doc:meta])* $name:ident $(<$axes:ident> = $stem:literal)? ($options:ident)) => {
        $crate::activation::module! {
            $(#[$doc])*
            $name $(<$axes>)? ($options) {
                $(
                    fn name(&self) -> String {
                        $crate::layer::declare::for_axes!($stem, $axes).into()
                    }
                )?
            }
        }

        impl$(<const $axes: usize>)? candle_core::Module for $name$(<$axes>)? {
            fn forward(&self, x: &candle_core::Tensor) -> candle_core::Result<candle_core::Tensor> {
                self.options.apply(x)
            }
        }

        impl$(<const $axes: usize>)? $options$(<$axes>)? {
            /// A new layer. It has no tensors, so it uses none of the arguments that every layer's `build` takes.
            pub fn build(
                &self,
                _: candle_core::DType,
                _: &candle_core::Device,
                _: &mut $crate::random::Generator,
            ) -> candle_core::Result<$name$(<$axes>)?> {
                $name::new(self.clone())
            }
        }
    };
}
pub(super) use stateless;

/// Like [`stateless!`], for a layer that draws at each call. Its options' `apply` also takes the stream, in training.
macro_rules! seeded {
    ($(#[$doc:meta])* $name:ident $(<$axes:ident> = $stem:literal)? ($options:ident)) => {
        $crate::activation::module! {
            $(#[$doc])*
            ///
            /// It is seeded as a [`Dropout`](crate::Dropout) is.
            #[derive(Default)]
            $name $(<$axes>)? ($options, stream: $crate::random::Stream) {
                $(
                    fn name(&self) -> String {
                        $crate::layer::declare::for_axes!($stem, $axes).into()
                    }
                )?

                fn stream(&self) -> Option<&$crate::random::Stream> {
                    Some(&self.stream)
                }

                fn stream_mut(&mut self) -> Option<&mut $crate::random::Stream> {
                    Some(&mut self.stream)
                }
            }
        }

        impl$(<const $axes: usize>)? $name$(<$axes>)? {
            /// The same module, drawing from the start of this seed's stream.
            #[must_use]
            pub fn with_seed(self, seed: u64) -> Self {
                Self { stream: $crate::random::Stream::new(Some(seed)), ..self }
            }

            /// The forward pass in the mode that [`train`](crate::Layer::train) or [`eval`](crate::Layer::eval) stored.
            pub fn forward(&self, x: &candle_core::Tensor) -> candle_core::Result<candle_core::Tensor> {
                candle_core::ModuleT::forward_t(self, x, self.mode.is_training())
            }

            /// One call of such a layer.
            fn once(
                x: &candle_core::Tensor,
                options: $crate::activation::DropoutFuncOptions,
            ) -> candle_core::Result<candle_core::Tensor> {
                let layer = Self::new($options { p: options.p, inplace: options.inplace })?;
                let stream = $crate::random::Stream::new(options.seed);
                layer.options.apply(x, options.training.then_some(&stream))
            }
        }

        impl$(<const $axes: usize>)? candle_core::ModuleT for $name$(<$axes>)? {
            fn forward_t(&self, x: &candle_core::Tensor, train: bool) -> candle_core::Result<candle_core::Tensor> {
                self.options.apply(x, train.then_some(&self.stream))
            }
        }

        impl$(<const $axes: usize>)? $options$(<$axes>)? {
            /// A new layer, whose seed comes from `generator`.
            pub fn build(
                &self,
                _: candle_core::DType,
                _: &candle_core::Device,
                generator: &mut $crate::random::Generator,
            ) -> candle_core::Result<$name$(<$axes>)?> {
                let layer = $name::new(*self)?;
                Ok($name { stream: generator.stream(), ..layer })
            }
        }
    };
}
pub(super) use seeded;

/// Refuses a size along some axis that is below `$least` or past the limit.
macro_rules! require_extents {
    ($field:ident, $least:literal) => {
        $crate::layer::declare::require_extents!($field, $field.iter(), $least)
    };
    ($field:ident, $sizes:expr, $least:literal) => {
        let most = $crate::backend::MAX_EXTENT;
        $crate::config::require!(
            $sizes.all(|size| ($least..=most).contains(size)),
            $field,
            "from {} to {most}",
            $least
        );
    };
}
pub(super) use require_extents;
