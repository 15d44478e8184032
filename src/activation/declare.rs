//! Macros that turn a formula into options, a module and a function.

use crate::config::Setting;
use crate::tree::Layer;

/// The formula of the module `M`. It is private, so that a module can gain an option.
pub(super) struct FormulaOf<M>(std::marker::PhantomData<M>);

/// Checks a module's options, and names the module in the error.
pub(crate) fn check_options(options: &dyn Setting, module: &dyn Layer) -> candle_core::Result<()> {
    options.check().map_err(|error| error.of(module.name()))
}

/// Declares a module that holds options and a mode. Further fields start from their defaults. With
/// `=> function`, its forward pass is a call of that.
macro_rules! module {
    ($(#[$attribute:meta])* $name:ident($options:ident) => $function:ident { $($layer_methods:tt)* }) => {
        $crate::activation::module! { $(#[$attribute])* $name($options) { $($layer_methods)* } }

        impl candle_core::Module for $name {
            fn forward(&self, x: &candle_core::Tensor) -> candle_core::Result<candle_core::Tensor> {
                $function(x, self.options)
            }
        }
    };
    ($(#[$attribute:meta])* $name:ident $(<$axes:ident>)? ($options:ident $(, $field:ident: $type:ty)*) { $($layer_methods:tt)* }) => {
        $(#[$attribute])*
        #[derive(Clone, Debug)]
        pub struct $name$(<const $axes: usize>)? {
            options: $options$(<$axes>)?,
            mode: $crate::tree::Mode,
            $($field: $type,)*
        }

        impl$(<const $axes: usize>)? $name$(<$axes>)? {
            /// A module with these options, if they are valid.
            pub fn new(options: $options$(<$axes>)?) -> candle_core::Result<Self> {
                let module = Self::unchecked(options);
                $crate::activation::check_options(&module.options, &module)?;
                Ok(module)
            }

            /// The forward pass checks the options again, so invalid ones are still an error.
            pub(super) fn unchecked(options: $options$(<$axes>)?) -> Self {
                Self { options, mode: Default::default(), $($field: Default::default()),* }
            }

            /// The options.
            pub fn options(&self) -> &$options$(<$axes>)? {
                &self.options
            }

            /// Replaces the options. If the new ones are not valid, nothing changes.
            pub fn set_options(&mut self, options: $options$(<$axes>)?) -> candle_core::Result<()> {
                self.options = Self::new(options)?.options;
                Ok(())
            }
        }

        /// Compares the options.
        impl$(<const $axes: usize>)? PartialEq for $name$(<$axes>)? {
            fn eq(&self, other: &Self) -> bool {
                self.options == other.options
            }
        }

        impl$(<const $axes: usize>)? $crate::tree::Layer for $name$(<$axes>)? {
            $crate::tree::stored_mode!();

            fn own_settings(&self) -> String {
                $crate::config::Options::describe(&self.options)
            }

            $($layer_methods)*
        }

        $crate::tree::display_as_layer!($name$(<$axes>, const $axes)?);
    };
}
pub(crate) use module;

/// Declares an elementwise activation.
///
/// Options are numbers; those in parentheses have no default. `+ inplace` adds that flag. The `check` block and
/// the two formulas see each option as a variable, and the formulas' number type is `R`. Options for which the
/// `function_also_takes` block is true are refused by the module alone. `saves_output` says that `backward` gives the
/// same from the output as from the input. `piecewise_linear` says that the slope is constant between kinks.
/// `tabulated` is the argument of `UnaryKernels::tabulated`.
macro_rules! elementwise {
    (
        $(#[doc = $doc:literal])*
        $name:ident, $function:ident, $options:ident $(($($(#[$required_doc:meta])* $required:ident,)+))? {
            $($(#[$field_doc:meta])* $field:ident = $default:expr,)*
        } $(+ $inplace:ident)?;
        $(check $check:block)?
        $(function_also_takes($given:ident) $also_takes:block)?
        $(piecewise_linear = $piecewise_linear:literal;)?
        $(saves_output = $saves_output:literal;)?
        $(tabulated = $length:ident;)?
        value($x:ident) $value:block
        backward($input:ident, $grad:ident) $backward:block
    ) => {
        $crate::config::options! {
            #[doc = concat!("The options of [`", stringify!($name), "`] and [`", stringify!($function), "`].")]
            #[derive(Copy)]
            $options $(($($(#[$required_doc])* $required: f64,)+))? {
                $($(#[$field_doc])* $field: f64 = $default,)*
                $(
                    /// PyTorch's flag. It changes nothing here: the input is never overwritten.
                    $inplace: bool = false,
                )?
            }
            $(check $check)?
        }

        $crate::activation::declare::module! {
            $(#[doc = $doc])*
            $name($options) => $function {
                fn next_call(&self, _: bool) -> Option<$crate::ops::Unary> {
                    if $crate::config::Setting::check(&self.options).is_ok() { Some(self.options.unary()) } else { None }
                }
            }
        }
        $crate::activation::declare::elementwise!(@default $name $($($required)+)?);

        $(#[doc = $doc])*
        pub fn $function(x: &candle_core::Tensor, options: $options) -> candle_core::Result<candle_core::Tensor> {
            let is_exempt = false $(|| { let $given = options; $also_takes })?;
            if !is_exempt {
                $crate::config::Options::checked(options, stringify!($name))?;
            }
            options.unary().apply(x)
        }

        const _: () = {
            use $crate::activation::declare::FormulaOf;
            use $crate::ops::{Unary, UnaryKernels};

            const COUNT: usize = <[&str]>::len(&[$($(stringify!($required),)+)? $(stringify!($field)),*]);

            impl $options {
                pub(super) fn unary(self) -> Unary {
                    const KERNELS: &UnaryKernels =
                        &$crate::activation::declare::elementwise!(@kernels $name, COUNT $(, $length)?);
                    let options = [$($(self.$required,)+)? $(self.$field),*];
                    Unary::with_kernels(KERNELS, &options, 0).saving_output(false $(|| $saves_output)?)
                }
            }

            #[allow(unused_variables, reason = "a formula need not use every option")]
            impl $crate::formula::Formula<COUNT> for FormulaOf<$name> {
                const NAME: &'static str = stringify!($function);
                const OPTIONS: [&'static str; COUNT] = [$($(stringify!($required),)+)? $(stringify!($field)),*];
                $(const IS_PIECEWISE_LINEAR: bool = $piecewise_linear;)?

                #[inline(always)]
                fn value<R: Real>($x: R, [$($($required,)+)? $($field),*]: [R; COUNT]) -> R $value

                #[inline(always)]
                fn backward<R: Real>($input: R, $grad: R, [$($($required,)+)? $($field),*]: [R; COUNT]) -> R $backward
            }
        };
    };
    (@kernels $name:ident, $count:ident) => { UnaryKernels::of::<FormulaOf<$name>, $count, false>() };
    (@kernels $name:ident, $count:ident, $length:ident) => {
        UnaryKernels::tabulated::<FormulaOf<$name>>($crate::backend::FormulaLength::$length)
    };
    (@default $name:ident) => {
        impl Default for $name {
            fn default() -> Self {
                Self::unchecked(Default::default())
            }
        }
    };
    (@default $name:ident $($required:ident)+) => {};
}
pub(super) use elementwise;
