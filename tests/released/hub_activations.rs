//! The activations that Hugging Face's configs name and PyTorch lacks.

use candle_core::{Module, Result};
use candle_layers::Activation;

use crate::check::{close, copyable, normal_cdf, reads_as, vector};

/// A row is a module, its options, its function, its name in JSON, some points, and its definition.
macro_rules! activations {
    ($($name:ident, $options:ident, $function:ident, $tag:literal, $points:expr, $definition:expr;)*) => {$(
        let (x, expected, options) = (vector(&$points), $points.map($definition), candle_layers::$options::default());
        copyable(&options);
        close(&candle_layers::$function(&x, options)?, &expected);

        let mut module = candle_layers::$name::new(options)?;
        module.set_options(options)?;
        assert_eq!(module.options(), &options);
        close(&Module::forward(&module, &x)?, &expected);
        assert_eq!(Activation::from(module), Activation::$name(candle_layers::$name::default()));
        reads_as!($tag, Activation::$name(candle_layers::$name::default()));
    )*};
}

pub fn run() -> Result<()> {
    activations! {
        GELU10, GELU10Options, gelu_10, "gelu_10", [-0.75, 1.5, 11.0], |x: f64| (x * normal_cdf(x)).min(10.0);
        Laplace, LaplaceOptions, laplace, "laplace", [0.25, 1.5],
            |x: f64| normal_cdf((1e6 * x - 707_107.0) / 282_095.0);
        SqrtSoftplus, SqrtSoftplusOptions, sqrt_softplus, "sqrtsoftplus", [-0.75, 1.5], |x: f64| x.exp().ln_1p().sqrt();
    }
    Ok(())
}
