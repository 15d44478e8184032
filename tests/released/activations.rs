//! Activations, dropouts, formulas of the user's own, and initialisers.

use candle_core::{DType, Result};
use candle_layers::*;

use crate::{CPU, close, matrix, vector};

pub fn run() -> Result<()> {
    activations()?;
    random_layers()?;
    formulas()?;
    initialisers()
}

fn activations() -> Result<()> {
    let (x, gate, up) = (matrix([[-2.0, 3.0]]), vector(&[0.0, 40.0]), vector(&[4.0, 0.5]));
    close(&threshold(&x, ThresholdOptions::new(1.0, 9.0))?, &[9.0, 3.0]);
    close(&softmax(&vector(&[0.0, 3f64.ln()]), SoftmaxOptions::default())?, &[0.25, 0.75]);
    close(&softmax2d(&x.unsqueeze(0)?, Softmax2dOptions::default())?, &[1.0, 1.0]);
    close(&glu(&vector(&[4.0, 0.0]), GLUOptions::default())?, &[2.0]);
    close(&reglu(&vector(&[4.0, 0.5]), ReGLUOptions::default())?, &[2.0]);
    close(&glu_pair(&gate, &up)?, &[2.0, 0.5]);
    close(&swiglu_pair(&gate, &up)?, &[0.0, 20.0]);
    close(&reglu_pair(&gate, &up)?, &[0.0, 20.0]);
    close(&geglu_pair(&gate, &up, GELUOptions::default())?, &[0.0, 20.0]);
    close(&Activation::from(candle_nn::Activation::Relu).gated(&gate, &up)?, &[0.0, 20.0]);
    close(&prelu(&x, &vector(&[0.5]))?, &[-1.0, 3.0]);
    close(PReLU::from_weight(vector(&[0.5]))?.weight(), &[0.5]);
    close(PReLU::new(PReLUOptions::default())?.weight(), &[0.25]);
    for name in ["gelu_accurate", "gelu_fast", "gelu_new", "gelu_python_tanh", "gelu_pytorch_tanh", "new_gelu"] {
        assert_eq!(name.parse::<Activation>()?.to_string(), "GELU(approximate=tanh)");
    }
    assert_eq!("gelu_python".parse::<Activation>()?, Activation::GELU(GELU::default()));
    Ok(())
}

fn random_layers() -> Result<()> {
    let (x, mut layer) = (matrix([[-2.0, 3.0]]), Dropout::new(DropoutOptions::default())?.with_seed(7));
    layer.set_options(layer.options().p(1.0))?;
    close(&layer.forward(&x)?, &[0.0, 0.0]);
    close(&Dropout2d::new(Dropout2dOptions::default().p(1.0))?.with_seed(7).forward(&x)?, &[0.0, 0.0]);
    close(&RReLU::new(RReLUOptions::default().lower(0.5).upper(0.5))?.with_seed(7).forward(&x)?, &[-1.0, 3.0]);

    let dropping = DropoutFuncOptions::default().p(1.0).inplace(false).seed(7);
    close(&dropout(&x, dropping.training(false))?, &[-2.0, 3.0]);
    close(&functional::dropout2d(&x, dropping)?, &[0.0, 0.0]);
    let halving = RReLUFuncOptions::default().lower(0.5).upper(0.5).training(true).inplace(false).seed(7);
    close(&rrelu(&x, halving)?, &[-1.0, 3.0]);
    Ok(())
}

/// `|x|`, with a backward pass of its own.
struct StraightThrough;

impl Formula for StraightThrough {
    const NAME: &str = "StraightThrough";
    const OPTIONS: [&str; 0] = [];

    fn value<R: Real>(x: R, _: [R; 0]) -> R {
        x.abs()
    }

    fn backward<R: Real>(_: R, grad: R, _: [R; 0]) -> R {
        grad
    }
}

/// Expressions that are all 1 at an `x` of 0. They use each method and operator of `Real`.
fn ones<R: Real>(x: R) -> [R; 6] {
    let holds: R::Mask = x.less(1.0) & x.less_eq(x) & x.greater_eq(0.0) & (x.equals(0.0) | x.greater(1.0));
    [
        R::select(holds & !x.is_nan(), 1.0, x),
        x.exp() * x.cos() * x.erfc(),
        x.sigmoid() * 2.0 - x.tanh() - x.exp_m1() - x.ln_1p(),
        x.softplus() / (x + 2.0).ln(),
        (-x.mul_add(x, -4.0)).sqrt() / 2.0,
        (x - 1.0).max(3.0).min(R::from(2.0)).clamp(x, 1.0),
    ]
}

fn formulas() -> Result<()> {
    close(&vector(&ones(0.0)), &[1.0; 6]);
    let (x, custom) = (vector(&[-2.0]), Custom::new(StraightThrough, [])?.inplace(true));
    close(&x.apply(&custom)?, &[2.0]);
    assert!(custom.options().is_empty());
    close(&vector(&[custom.gain()?, Activation::from(ReLU::default()).gain()?]), &[1.0, 2f64.sqrt()]);
    Ok(())
}

fn initialisers() -> Result<()> {
    let sample = |init: Init| init.sample((1, 2), DType::F64, CPU, &mut Generator::default());
    close(&sample(Init::Constant(ConstantOptions::new(3.0)))?, &[3.0, 3.0]);
    close(&sample(Init::Sparse(SparseOptions::new(1.0)))?, &[0.0, 0.0]);
    close(&vector(&[calculate_gain(Nonlinearity::LeakyReLU, Some(7.0))]), &[0.2]);
    assert_eq!(fan_in_and_fan_out((2, 3, 5))?, (15, 10));
    assert_eq!(Gain::from(2.0), Gain::Value(2.0));
    assert_eq!(Gain::from(Nonlinearity::Tanh), Gain::Nonlinearity(Nonlinearity::Tanh));
    assert_eq!(Gain::from(SiLU::default()), Gain::Activation(SiLU::default().into()));
    assert_eq!(Generator::new(0).permutation(1), [0u32]);
    Ok(())
}
