//! The schemes and their options.

use std::fmt;

use super::gain::{FanMode, Gain, Nonlinearity};
use crate::config::{
    Checked, Fields, Json, Options, Setting, options, require, same_name, serde_by_setting, split_type, unknown_name,
    with_type,
};

options! {
    /// The options of [`Init::Uniform`].
    #[derive(Copy)]
    UniformOptions {
        /// The lower bound.
        a: f64 = 0.0,
        /// The upper bound, which is never drawn.
        b: f64 = 1.0,
    }
    check {
        require!(a.is_finite(), a, "finite");
        require!(b.is_finite() && b >= a, b, "finite and at least a ({a})");
    }
}

options! {
    /// The options of [`Init::Normal`].
    #[derive(Copy)]
    NormalOptions {
        /// The mean.
        mean: f64 = 0.0,
        /// The standard deviation.
        std: f64 = 1.0,
    }
    check {
        require!(mean.is_finite(), mean, "finite");
        require!(std.is_finite() && std >= 0.0, std, "finite and at least 0");
    }
}

options! {
    /// The options of [`Init::TruncNormal`].
    #[derive(Copy)]
    TruncNormalOptions {
        /// The mean, before truncation.
        mean: f64 = 0.0,
        /// The standard deviation, before truncation.
        std: f64 = 1.0,
        /// The lowest value. It is not scaled by `std`.
        a: f64 = -2.0,
        /// The highest value.
        b: f64 = 2.0,
    }
    check {
        require!(mean.is_finite(), mean, "finite");
        require!(std.is_finite() && std > 0.0, std, "finite and more than 0");
        require!(b >= a, b, "at least a ({a})");
    }
}

options! {
    /// The options of [`Init::Constant`].
    #[derive(Copy)]
    ConstantOptions(
        /// The value of every element.
        val: f64,
    ) {}
}

options! {
    /// The options of [`Init::Dirac`].
    #[derive(Copy)]
    DiracOptions {
        /// The convolution's number of groups.
        groups: usize = 1,
    }
    check { require!(groups > 0, groups, "at least 1"); }
}

options! {
    /// The options of [`Init::XavierUniform`] and [`Init::XavierNormal`].
    XavierOptions {
        /// A factor on the weights: a number, a [`Nonlinearity`] or an activation.
        gain: Gain as impl Into<Gain> = Gain::Value(1.0),
    }
    check { require!(!gain.is_negative(), gain, "at least 0"); }
}

options! {
    /// The options of [`Init::KaimingUniform`] and [`Init::KaimingNormal`].
    KaimingOptions {
        /// The negative slope, for [`Nonlinearity::LeakyReLU`].
        a: f64 = 0.0,
        /// Which fan to scale by.
        mode: FanMode = FanMode::FanIn,
        /// What follows the layer: a [`Nonlinearity`], an activation, or the gain itself.
        nonlinearity: Gain as impl Into<Gain> = Gain::Nonlinearity(Nonlinearity::LeakyReLU),
    }
    check { require!(!nonlinearity.is_negative(), nonlinearity, "at least 0"); }
}

options! {
    /// The options of [`Init::Orthogonal`].
    OrthogonalOptions {
        /// A factor on the weights: a number, a [`Nonlinearity`] or an activation.
        gain: Gain as impl Into<Gain> = Gain::Value(1.0),
    }
}

options! {
    /// The options of [`Init::Sparse`].
    #[derive(Copy)]
    SparseOptions(
        /// The share of each column that is zero.
        sparsity: f64,
    ) {
        /// The standard deviation of the other elements.
        std: f64 = 0.01,
    }
    check {
        require!((0.0..=1.0).contains(&sparsity), sparsity, "from 0 to 1");
        NormalOptions { mean: 0.0, std }.check()?;
    }
}

macro_rules! schemes {
    (
        with options { $($(#[$doc:meta])* $name:ident($options:ty) = $tag:literal,)* }
        without { $($(#[$plain_doc:meta])* $plain:ident = $plain_tag:literal,)* }
    ) => {
        /// A way to fill a tensor: one of the functions of `torch.nn.init`, with its arguments.
        ///
        /// In JSON it is `{"type": "kaiming_normal", "nonlinearity": "relu"}`, or a bare name for the defaults.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum Init {
            $($(#[$doc])* $name($options),)*
            $($(#[$plain_doc])* $plain,)*
        }

        impl Init {
            pub(super) fn name(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => $tag,)*
                    $(Self::$plain => $plain_tag,)*
                }
            }
        }

        impl Setting for Init {
            fn read(json: Json) -> Checked<Self> {
                let (name, fields) = split_type(json)?;
                $(if same_name(&name, $tag) {
                    return Setting::read(fields).map(Self::$name);
                })*
                $(if same_name(&name, $plain_tag) {
                    return Fields::new(fields, &[]).map(|_| Self::$plain);
                })*
                Err(unknown_name("initialiser", &name, &[$($tag,)* $($plain_tag),*]))
            }

            fn write(&self) -> Json {
                match self {
                    $(Self::$name(options) => with_type($tag, options.write()),)*
                    _ => with_type(self.name(), Json::Null),
                }
            }

            fn check(&self) -> Checked {
                match self {
                    $(Self::$name(options) => options.check(),)*
                    _ => Ok(()),
                }
            }
        }

        impl fmt::Display for Init {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                match self {
                    $(Self::$name(options) => write!(f, "{}({})", $tag, options.describe()),)*
                    _ => write!(f, "{}()", self.name()),
                }
            }
        }
    };
}

schemes! {
    with options {
        /// `U(−b, b)` with `b = gain · √(3 / fan)`.
        KaimingUniform(KaimingOptions) = "kaiming_uniform",
        /// `N(0, gain² / fan)`.
        KaimingNormal(KaimingOptions) = "kaiming_normal",
        /// `U(−b, b)` with `b = gain · √(6 / (fan_in + fan_out))`.
        XavierUniform(XavierOptions) = "xavier_uniform",
        /// `N(0, 2 · gain² / (fan_in + fan_out))`.
        XavierNormal(XavierOptions) = "xavier_normal",
        /// `U(a, b)`.
        Uniform(UniformOptions) = "uniform",
        /// `N(mean, std²)`.
        Normal(NormalOptions) = "normal",
        /// `N(mean, std²)`, drawn again wherever it falls outside `a..=b`.
        TruncNormal(TruncNormalOptions) = "trunc_normal",
        /// One value everywhere.
        Constant(ConstantOptions) = "constant",
        /// A convolution kernel that passes its input through.
        Dirac(DiracOptions) = "dirac",
        /// A random matrix with orthonormal rows or columns. Dimensions after the first count as one.
        Orthogonal(OrthogonalOptions) = "orthogonal",
        /// A normal matrix with a share of each column zeroed.
        Sparse(SparseOptions) = "sparse",
    }
    without {
        /// All ones.
        Ones = "ones",
        /// All zeros.
        Zeros = "zeros",
        /// The identity matrix, or as much of it as fits.
        Eye = "eye",
    }
}

serde_by_setting!(Init);
