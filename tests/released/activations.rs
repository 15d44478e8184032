//! Every activation as a function, a module and a variant of `Activation`, against its definition.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use candle_core::{Module, ModuleT, Result, Tensor};
use candle_layers::{
    Activation, CELU, CELUOptions, ELU, ELUOptions, GELU, GELUApproximation, GELUOptions, GLU, GLUOptions, GeGLU,
    GeGLUOptions, Generator, Hardshrink, HardshrinkOptions, Hardsigmoid, HardsigmoidOptions, Hardswish,
    HardswishOptions, Hardtanh, HardtanhOptions, Identity, IdentityOptions, Layer, LeakyReLU, LeakyReLUOptions,
    LogSigmoid, LogSigmoidOptions, LogSoftmax, LogSoftmaxOptions, Mish, MishOptions, PReLU, PReLUOptions, QuickGELU,
    QuickGELUOptions, RReLU, RReLUOptions, ReGLU, ReGLUOptions, ReLU, ReLU6, ReLU6Options, ReLUOptions, SELU,
    SELUOptions, SiLU, SiLUOptions, Sigmoid, SigmoidOptions, Softmax, Softmax2d, Softmax2dOptions, SoftmaxOptions,
    Softmin, SoftminOptions, Softplus, SoftplusOptions, Softshrink, SoftshrinkOptions, Softsign, SoftsignOptions,
    SquaredReLU, SquaredReLUOptions, SwiGLU, SwiGLUOptions, Tanh, TanhOptions, Tanhshrink, TanhshrinkOptions,
    Threshold, ThresholdOptions, celu, check_gradient, elu, geglu, geglu_pair, gelu, glu, glu_pair, hardshrink,
    hardsigmoid, hardswish, hardtanh, leaky_relu, log_softmax, logsigmoid, mish, prelu, quick_gelu, reglu, reglu_pair,
    relu, relu6, selu, sigmoid, silu, softmax, softmax2d, softmin, softplus, softshrink, softsign, squared_relu,
    swiglu, swiglu_pair, tanh, tanhshrink, threshold,
};

use crate::check::{close, logistic, matrix, near, normal_cdf, plain_data, reads_as, vector};

/// On every side of every kink below, and on none.
const POINTS: [f64; 6] = [-3.5, -0.75, 0.25, 1.5, 2.5, 6.5];
const SELU_ALPHA: f64 = 1.673_263_242_354_377;
const SELU_SCALE: f64 = 1.050_700_987_355_48;

/// Checks what all activation modules have, and gives the module. `$other` is one that may have other options.
macro_rules! module {
    ($name:ident, $tag:literal, $other:expr, $options:expr, $x:expr, $expected:expr) => {{
        let (module, mut other) = ($name::new($options)?, $other);
        assert_eq!(module.options(), &$options);
        assert_eq!(other == module, other.options() == module.options());
        other.set_options($options)?;
        assert_eq!(other, module);
        plain_data(&module);
        assert_eq!(module.name(), stringify!($name));
        assert!(module.to_string().starts_with(concat!(stringify!($name), "(")));
        close(&module.forward_t($x, false)?, $expected);

        let activation = Activation::from(module.clone());
        assert_eq!(activation, Activation::$name(module.clone()));
        close(&activation.forward_t($x, false)?, $expected);
        let mut json = serde_json::json!($options);
        json["type"] = $tag.into();
        reads_as!(json, activation);
        module
    }};
}

/// The same for a module with default options, which a bare name gives.
macro_rules! module_with_default {
    ($name:ident, $tag:literal, $options:expr, $x:expr, $expected:expr) => {{
        assert_eq!($name::default(), $name::new(Default::default())?);
        assert_eq!($tag.parse::<Activation>()?, Activation::$name($name::default()));
        module!($name, $tag, $name::default(), $options, $x, $expected)
    }};
}

/// A row is a module, its function, its name in JSON, some options, and the output for `$x`.
macro_rules! activations {
    ($x:expr; $($name:ident, $function:ident, $tag:literal, $options:expr => $expected:expr;)*) => {$(
        let expected = $expected;
        close(&$function($x, $options)?, &expected);
        let module = module_with_default!($name, $tag, $options, $x, &expected);
        close(&Module::forward(&module, $x)?, &expected);
        check_gradient(&module, $x)?;
    )*};
}

fn each(function: impl Fn(f64) -> f64) -> [f64; 6] {
    POINTS.map(function)
}

/// `function` of each element of the first half, and its partner in the second.
fn halves(function: impl Fn(f64, f64) -> f64) -> [f64; 3] {
    [0, 1, 2].map(|index| function(POINTS[index], POINTS[index + 3]))
}

fn tanh_gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

pub fn run() -> Result<()> {
    let x = vector(&POINTS);
    piecewise(&x)?;
    smooth(&x)?;
    over_a_dimension(&x)?;
    gated(&x)?;
    irregular(&x)?;
    learnt_slopes()?;
    any_activation(&x)
}

fn piecewise(x: &Tensor) -> Result<()> {
    let ramp = |x: f64| (x / 6.0 + 0.5).clamp(0.0, 1.0);
    activations! {
        x;
        ReLU, relu, "relu", ReLUOptions::default() => each(|x| x.max(0.0));
        ReLU6, relu6, "relu6", ReLU6Options::default() => each(|x| x.clamp(0.0, 6.0));
        SquaredReLU, squared_relu, "relu2", SquaredReLUOptions::default() => each(|x| x.max(0.0).powi(2));
        LeakyReLU, leaky_relu, "leaky_relu", LeakyReLUOptions::default().negative_slope(0.2)
            => each(|x| x.max(0.2 * x));
        Hardtanh, hardtanh, "hardtanh", HardtanhOptions::default().min_val(-0.5).max_val(2.0)
            => each(|x| x.clamp(-0.5, 2.0));
        Hardsigmoid, hardsigmoid, "hardsigmoid", HardsigmoidOptions::default() => each(ramp);
        Hardswish, hardswish, "hardswish", HardswishOptions::default() => each(|x| x * ramp(x));
        Hardshrink, hardshrink, "hardshrink", HardshrinkOptions::default().lambd(1.0)
            => [-3.5, 0.0, 0.0, 1.5, 2.5, 6.5];
        Softshrink, softshrink, "softshrink", SoftshrinkOptions::default().lambd(1.0)
            => [-2.5, 0.0, 0.0, 0.5, 1.5, 5.5];
    }

    let overwritten = x.copy()?;
    relu(&overwritten, ReLUOptions::default().inplace(true))?;
    close(&overwritten, &each(|x| x.max(0.0)));
    assert!(Softshrink::new(SoftshrinkOptions::default().lambd(-1.0)).is_err());
    Ok(())
}

fn smooth(x: &Tensor) -> Result<()> {
    let above_zero_or = |below: fn(f64) -> f64| each(|x| if x > 0.0 { x } else { below(x) });
    activations! {
        x;
        ELU, elu, "elu", ELUOptions::default().alpha(2.0) => above_zero_or(|x| 2.0 * x.exp_m1());
        CELU, celu, "celu", CELUOptions::default().alpha(2.0) => above_zero_or(|x| 2.0 * (x / 2.0).exp_m1());
        SELU, selu, "selu", SELUOptions::default()
            => above_zero_or(|x| SELU_ALPHA * x.exp_m1()).map(|y| SELU_SCALE * y);
        GELU, gelu, "gelu", GELUOptions::default() => each(|x| x * normal_cdf(x));
        GELU, gelu, "gelu", GELUOptions::default().approximate(GELUApproximation::Tanh) => each(tanh_gelu);
        QuickGELU, quick_gelu, "quick_gelu", QuickGELUOptions::default() => each(|x| x * logistic(1.702 * x));
        Sigmoid, sigmoid, "sigmoid", SigmoidOptions::default() => each(logistic);
        LogSigmoid, logsigmoid, "logsigmoid", LogSigmoidOptions::default() => each(|x| logistic(x).ln());
        Softplus, softplus, "softplus", SoftplusOptions::default().beta(2.0).threshold(4.0)
            => each(|x| if 2.0 * x > 4.0 { x } else { (2.0 * x).exp().ln_1p() / 2.0 });
        SiLU, silu, "silu", SiLUOptions::default() => each(|x| x * logistic(x));
        Mish, mish, "mish", MishOptions::default() => each(|x| x * x.exp().ln_1p().tanh());
        Tanh, tanh, "tanh", TanhOptions::default() => each(f64::tanh);
        Tanhshrink, tanhshrink, "tanhshrink", TanhshrinkOptions::default() => each(|x| x - x.tanh());
        Softsign, softsign, "softsign", SoftsignOptions::default() => each(|x| x / (1.0 + x.abs()));
    }
    Ok(())
}

fn over_a_dimension(x: &Tensor) -> Result<()> {
    let share = |x: f64, sign: f64| (sign * x).exp() / each(|x| (sign * x).exp()).iter().sum::<f64>();
    // With no `dim`, each of these would run along the first dimension, which has one element.
    let row = x.reshape((1, 1, 6))?;
    activations! {
        &row;
        Softmax, softmax, "softmax", SoftmaxOptions::default().dim(-1) => each(|x| share(x, 1.0));
        Softmin, softmin, "softmin", SoftminOptions::default().dim(-1) => each(|x| share(x, -1.0));
        LogSoftmax, log_softmax, "log_softmax", LogSoftmaxOptions::default().dim(2) => each(|x| share(x, 1.0).ln());
    }
    let pixel = x.reshape((1, 6, 1, 1))?;
    activations!(&pixel; Softmax2d, softmax2d, "softmax2d", Softmax2dOptions::default() => each(|x| share(x, 1.0)););
    Ok(())
}

fn gated(x: &Tensor) -> Result<()> {
    activations! {
        x;
        GLU, glu, "glu", GLUOptions::default().dim(0) => halves(|up, gate| logistic(gate) * up);
        SwiGLU, swiglu, "swiglu", SwiGLUOptions::default().gate_first(false)
            => halves(|up, gate| gate * logistic(gate) * up);
        ReGLU, reglu, "reglu", ReGLUOptions::default().dim(0) => halves(|gate, up| gate.max(0.0) * up);
        GeGLU, geglu, "geglu", GeGLUOptions::default().approximate(GELUApproximation::Tanh)
            => halves(|gate, up| tanh_gelu(gate) * up);
    }

    let (gate, up) = (&vector(&POINTS[..3]), &vector(&POINTS[3..]));
    close(&glu_pair(gate, up)?, &halves(|gate, up| logistic(gate) * up));
    close(&swiglu_pair(gate, up)?, &halves(|gate, up| gate * logistic(gate) * up));
    close(&reglu_pair(gate, up)?, &halves(|gate, up| gate.max(0.0) * up));
    close(&geglu_pair(gate, up, GELUOptions::default())?, &halves(|gate, up| gate * normal_cdf(gate) * up));
    close(&Activation::from(SiLU::default()).gated(gate, up)?, &halves(|gate, up| gate * logistic(gate) * up));
    close(&Activation::from(Tanh::default()).gated(gate, up)?, &halves(|gate, up| gate.tanh() * up));
    Ok(())
}

/// Those with no function, no default, or a function with other arguments.
fn irregular(x: &Tensor) -> Result<()> {
    let identity = module_with_default!(Identity, "identity", IdentityOptions::default(), x, &POINTS);
    close(&Module::forward(&identity, x)?, &POINTS);

    let (options, expected) = (ThresholdOptions::new(1.0, 9.0), [9.0, 9.0, 9.0, 1.5, 2.5, 6.5]);
    let other = Threshold::new(ThresholdOptions::new(0.0, 0.0))?;
    let module = module!(Threshold, "threshold", other, options, x, &expected);
    close(&Module::forward(&module, x)?, &expected);
    close(&threshold(x, options)?, &expected);

    let half_leak = each(|x| x.max(0.5 * x));
    module_with_default!(RReLU, "rrelu", RReLUOptions::default().lower(0.25).upper(0.75), x, &half_leak);

    // A new PReLU's weight is f32.
    let single = x.to_dtype(candle_core::DType::F32)?;
    let module = module_with_default!(PReLU, "prelu", PReLUOptions::default().init(0.5), &single, &half_leak);
    close(&Module::forward(&module, &single)?, &half_leak);
    Ok(())
}

fn learnt_slopes() -> Result<()> {
    let (x, slopes) = (matrix([[-2.0, -2.0], [3.0, -4.0]]), vector(&[0.5, 2.0]));
    close(&prelu(&x, &slopes)?, &[-1.0, -4.0, 3.0, -8.0]);

    let mut module = PReLU::from_weight(slopes)?;
    assert_eq!(module.options().num_parameters, 2);
    close(&module.forward(&x)?, &[-1.0, -4.0, 3.0, -8.0]);
    module.reset(&mut Generator::new(0))?;
    close(module.weight(), &[0.25, 0.25]);
    Ok(())
}

fn any_activation(x: &Tensor) -> Result<()> {
    let mut leaky = Activation::from(candle_nn::Activation::LeakyRelu(0.2));
    close(&Activation::forward(&leaky, x)?, &each(|x| x.max(0.2 * x)));
    assert_eq!(leaky.to_string(), "LeakyReLU(negative_slope=0.2)");
    leaky.eval();
    assert!(!leaky.is_training());

    // Half of a standard normal's mean square is above zero.
    near(Activation::from(ReLU::default()).gain()?, SQRT_2, 1e-6);
    assert!(Activation::from(Softmax::default()).gain().is_err());

    for name in ["gelu_accurate", "gelu_fast", "gelu_new", "gelu_python_tanh", "gelu_pytorch_tanh", "new_gelu"] {
        close(&name.parse::<Activation>()?.forward(x)?, &each(tanh_gelu));
    }
    reads_as!("gelu_python", Activation::GELU(GELU::default()));
    reads_as!("linear", Activation::Identity(Identity::default()));
    reads_as!("swish", Activation::SiLU(SiLU::default()));
    reads_as!("nn.LeakyReLU", Activation::LeakyReLU(LeakyReLU::default()));
    assert!("no such name".parse::<Activation>().is_err());
    Ok(())
}
