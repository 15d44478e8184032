//! Every options struct with its fields, defaults, setters and JSON keys, and every enum of names.

use std::collections::HashSet;

use candle_core::Result;
use candle_layers::loss::{BCEWithLogitsOptions, CrossEntropyOptions, Reduction};
use candle_layers::{
    CELUOptions, ConstantOptions, DiracOptions, DropoutFuncOptions, DropoutOptions, ELUOptions, FanMode,
    GELUApproximation, GELUOptions, GLUOptions, Gain, GeGLUOptions, HardshrinkOptions, HardsigmoidOptions,
    HardswishOptions, HardtanhOptions, IdentityOptions, Init, KaimingOptions, LayerNormOptions, LeakyReLUOptions,
    LinearOptions, LogSigmoidOptions, LogSoftmaxOptions, MishOptions, Nonlinearity, NormalOptions, OrthogonalOptions,
    PReLUOptions, QuickGELUOptions, RMSNormOptions, RReLUFuncOptions, RReLUOptions, ReGLUOptions, ReLU6Options,
    ReLUOptions, SELUOptions, SiLUOptions, SigmoidOptions, Softmax2dOptions, SoftmaxOptions, SoftminOptions,
    SoftplusOptions, SoftshrinkOptions, SoftsignOptions, SparseOptions, SquaredReLUOptions, SwiGLUOptions, TanhOptions,
    TanhshrinkOptions, ThresholdOptions, TruncNormalOptions, UniformOptions, XavierOptions,
};

use crate::check::{copyable, reads_as};

/// A row is some options, then `field: Type = its value there => an argument for its setter`.
macro_rules! fields {
    ($($start:expr => { $($field:ident: $type:ty = $value:expr => $argument:expr),* })*) => {$(
        reads_as!({ $(stringify!($field): $start.$field),* }, $start);
        $(
            let mut assigned = $start;
            let found: &$type = &assigned.$field;
            assert_eq!(found, &$value);
            assigned.$field = <$type>::from($argument);
            assert_ne!(assigned, $start);
            assert_eq!(assigned, $start.$field($argument));
            let written = serde_json::to_value(&assigned).unwrap();
            assert_eq!(written[stringify!($field)], serde_json::json!(assigned.$field));
            reads_as!(written, assigned);
        )*
    )*};
}

/// The same for options that are `Copy`.
macro_rules! copy_fields {
    ($($start:expr => $fields:tt)*) => {$(
        copyable(&$start);
        fields!($start => $fields);
    )*};
}

macro_rules! choices {
    ($type:ident: $($variant:ident = $name:literal),*) => {
        $(
            copyable(&$type::$variant);
            assert_eq!($type::$variant.to_string(), $name);
            assert_eq!($name.parse::<$type>()?, $type::$variant);
            reads_as!($name, $type::$variant);
        )*
        assert_eq!(HashSet::from([$($type::$variant),*]).len(), [$($name),*].len());
        assert!("no such name".parse::<$type>().is_err());
    };
}

pub fn run() -> Result<()> {
    elementwise();
    other_activations();
    schemes();
    layers_and_losses();
    enums()
}

fn elementwise() {
    copy_fields! {
        CELUOptions::default() => { alpha: f64 = 1.0 => 2.0, inplace: bool = false => true }
        ELUOptions::default() => { alpha: f64 = 1.0 => 2.0, inplace: bool = false => true }
        GELUOptions::default() => {
            approximate: GELUApproximation = GELUApproximation::None => GELUApproximation::Tanh
        }
        HardshrinkOptions::default() => { lambd: f64 = 0.5 => 2.0 }
        HardsigmoidOptions::default() => { inplace: bool = false => true }
        HardswishOptions::default() => { inplace: bool = false => true }
        HardtanhOptions::default() => {
            min_val: f64 = -1.0 => -2.0,
            max_val: f64 = 1.0 => 2.0,
            inplace: bool = false => true
        }
        IdentityOptions::default() => {}
        LeakyReLUOptions::default() => { negative_slope: f64 = 0.01 => 0.2, inplace: bool = false => true }
        LogSigmoidOptions::default() => {}
        MishOptions::default() => { inplace: bool = false => true }
        QuickGELUOptions::default() => {}
        ReLUOptions::default() => { inplace: bool = false => true }
        ReLU6Options::default() => { inplace: bool = false => true }
        SELUOptions::default() => { inplace: bool = false => true }
        SigmoidOptions::default() => {}
        SiLUOptions::default() => { inplace: bool = false => true }
        SoftplusOptions::default() => { beta: f64 = 1.0 => 2.0, threshold: f64 = 20.0 => 5.0 }
        SoftshrinkOptions::default() => { lambd: f64 = 0.5 => 2.0 }
        SoftsignOptions::default() => {}
        SquaredReLUOptions::default() => {}
        TanhOptions::default() => {}
        TanhshrinkOptions::default() => {}
        ThresholdOptions::new(1.0, 2.0) => {
            threshold: f64 = 1.0 => 3.0,
            value: f64 = 2.0 => 4.0,
            inplace: bool = false => true
        }
    }
}

fn other_activations() {
    copy_fields! {
        GLUOptions::default() => { dim: isize = -1 => 0isize }
        GeGLUOptions::default() => {
            dim: isize = -1 => 0isize,
            gate_first: bool = true => false,
            approximate: GELUApproximation = GELUApproximation::None => GELUApproximation::Tanh
        }
        ReGLUOptions::default() => { dim: isize = -1 => 0isize, gate_first: bool = true => false }
        SwiGLUOptions::default() => { dim: isize = -1 => 0isize, gate_first: bool = true => false }
        LogSoftmaxOptions::default() => { dim: Option<isize> = None => -1isize }
        SoftmaxOptions::default() => { dim: Option<isize> = None => -1isize }
        SoftminOptions::default() => { dim: Option<isize> = None => -1isize }
        Softmax2dOptions::default() => {}
        PReLUOptions::default() => { num_parameters: usize = 1 => 3usize, init: f64 = 0.25 => 0.5 }
        RReLUOptions::default() => {
            lower: f64 = 1.0 / 8.0 => 0.25,
            upper: f64 = 1.0 / 3.0 => 0.5,
            inplace: bool = false => true
        }
        RReLUFuncOptions::default() => {
            lower: f64 = 1.0 / 8.0 => 0.25,
            upper: f64 = 1.0 / 3.0 => 0.5,
            training: bool = false => true,
            inplace: bool = false => true,
            seed: Option<u64> = None => 7u64
        }
        DropoutOptions::default() => { p: f64 = 0.5 => 0.25, inplace: bool = false => true }
        DropoutFuncOptions::default() => {
            p: f64 = 0.5 => 0.25,
            training: bool = true => false,
            inplace: bool = false => true,
            seed: Option<u64> = None => 7u64
        }
    }
}

fn schemes() {
    copy_fields! {
        ConstantOptions::new(1.0) => { val: f64 = 1.0 => 2.0 }
        DiracOptions::default() => { groups: usize = 1 => 2usize }
        NormalOptions::default() => { mean: f64 = 0.0 => 3.0, std: f64 = 1.0 => 2.0 }
        SparseOptions::new(0.5) => { sparsity: f64 = 0.5 => 0.25, std: f64 = 0.01 => 2.0 }
        TruncNormalOptions::default() => {
            mean: f64 = 0.0 => 1.0,
            std: f64 = 1.0 => 2.0,
            a: f64 = -2.0 => -3.0,
            b: f64 = 2.0 => 3.0
        }
        UniformOptions::default() => { a: f64 = 0.0 => -1.0, b: f64 = 1.0 => 2.0 }
    }
    fields! {
        KaimingOptions::default() => {
            a: f64 = 0.0 => 0.5,
            mode: FanMode = FanMode::FanIn => FanMode::FanOut,
            nonlinearity: Gain = Gain::Nonlinearity(Nonlinearity::LeakyReLU) => Nonlinearity::Tanh
        }
        OrthogonalOptions::default() => { gain: Gain = Gain::Value(1.0) => Nonlinearity::Tanh }
        XavierOptions::default() => { gain: Gain = Gain::Value(1.0) => 2.0 }
    }
}

fn layers_and_losses() {
    fields! {
        LinearOptions::new(2, 3) => {
            in_features: usize = 2 => 4usize,
            out_features: usize = 3 => 5usize,
            bias: bool = true => false,
            init: Option<Init> = None => Init::Eye,
            bias_init: Option<Init> = None => Init::Zeros
        }
        LayerNormOptions::new(vec![2]) => {
            normalized_shape: Vec<usize> = [2] => vec![3, 4],
            eps: f64 = 1e-5 => 0.5,
            elementwise_affine: bool = true => false,
            bias: bool = true => false
        }
        RMSNormOptions::new(vec![2]) => {
            normalized_shape: Vec<usize> = [2] => vec![3, 4],
            eps: Option<f64> = None => 0.5,
            elementwise_affine: bool = true => false
        }
        BCEWithLogitsOptions::default() => { reduction: Reduction = Reduction::Mean => Reduction::Sum }
        CrossEntropyOptions::default() => {
            ignore_index: i64 = -100 => 0i64,
            label_smoothing: f64 = 0.0 => 0.1,
            reduction: Reduction = Reduction::Mean => Reduction::Sum
        }
    }
}

fn enums() -> Result<()> {
    choices!(FanMode: FanIn = "fan_in", FanOut = "fan_out");
    choices!(GELUApproximation: None = "none", Tanh = "tanh");
    choices!(Reduction: Mean = "mean", Sum = "sum", None = "none");
    choices! {
        Nonlinearity: Linear = "linear", Conv1D = "conv1d", Conv2D = "conv2d", Conv3D = "conv3d",
        ConvTranspose1D = "conv_transpose1d", ConvTranspose2D = "conv_transpose2d",
        ConvTranspose3D = "conv_transpose3d", Sigmoid = "sigmoid", Tanh = "tanh", ReLU = "relu",
        LeakyReLU = "leaky_relu", SELU = "selu"
    }
    Ok(())
}
