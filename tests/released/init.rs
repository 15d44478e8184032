//! The initialisers, their gains and fans, and the seeded `VarBuilder`.

use std::f64::consts::SQRT_2;

use candle_core::{DType, Result, Shape, Tensor};
use candle_layers::{
    Activation, ConstantOptions, DiracOptions, FanMode, Gain, Generator, Init, KaimingOptions, Nonlinearity,
    NormalOptions, OrthogonalOptions, ReLU, SparseOptions, TruncNormalOptions, UniformOptions, XavierOptions,
    calculate_gain, fan_in_and_fan_out,
};
use candle_nn::VarMap;

use crate::check::{CPU, close, near, normal_cdf, reads_as, values, variable, vector};

fn sample(init: &Init, shape: impl Into<Shape>) -> Result<Tensor> {
    init.sample(shape, DType::F64, CPU, &mut Generator::new(0))
}

pub fn run() -> Result<()> {
    gains()?;
    distributions()?;
    patterns()?;
    json();
    filling()
}

fn gains() -> Result<()> {
    assert_eq!(calculate_gain(Nonlinearity::Linear, None), 1.0);
    assert_eq!(calculate_gain(Nonlinearity::SELU, None), 0.75);
    near(calculate_gain(Nonlinearity::Tanh, None), 5.0 / 3.0, 1e-12);
    near(calculate_gain(Nonlinearity::ReLU, None), SQRT_2, 1e-12);
    near(calculate_gain(Nonlinearity::LeakyReLU, Some(7.0)), 0.2, 1e-12);
    assert_eq!(fan_in_and_fan_out((2, 3, 5))?, (15, 10));
    assert!(fan_in_and_fan_out(vec![2]).is_err());

    let relu = Activation::from(ReLU::default());
    assert_eq!(Gain::from(2.0), Gain::Value(2.0));
    assert_eq!(Gain::from(Nonlinearity::ReLU), Gain::Nonlinearity(Nonlinearity::ReLU));
    assert_eq!(Gain::from(ReLU::default()), Gain::Activation(relu.clone()));
    reads_as!(2.0, Gain::Value(2.0));
    reads_as!("relu", Gain::Nonlinearity(Nonlinearity::ReLU));
    reads_as!({ "type": "relu" }, Gain::from(relu));
    Ok(())
}

/// The weights have a fan-in of 100 and a fan-out of 400, and each tolerance is over five standard errors.
fn distributions() -> Result<()> {
    let kaiming = KaimingOptions::default;
    // How many deviations from the mean the draws reach: √3 for a uniform, and over 3 for a normal.
    let (uniform, normal) = (1.72..=1.74, 3.0..=f64::INFINITY);
    // The deviation of a standard normal that is cut off at ±1.
    let density_at_1 = (-0.5f64).exp() / std::f64::consts::TAU.sqrt();
    let truncated_std = (1.0 - 2.0 * density_at_1 / (2.0 * normal_cdf(1.0) - 1.0)).sqrt();
    let truncated = 0.99 / truncated_std..=1.0 / truncated_std + 1e-9;
    let cases = [
        (Init::KaimingUniform(kaiming().nonlinearity(ReLU::default())), 0.0, SQRT_2 / 10.0, &uniform),
        (Init::KaimingNormal(kaiming().a(7.0).mode(FanMode::FanOut)), 0.0, 0.2 / 20.0, &normal),
        (Init::XavierUniform(XavierOptions::default().gain(3.0)), 0.0, 3.0 / 250f64.sqrt(), &uniform),
        (Init::XavierNormal(XavierOptions::default()), 0.0, 1.0 / 250f64.sqrt(), &normal),
        (Init::Uniform(UniformOptions::default().a(2.0).b(8.0)), 5.0, 3f64.sqrt(), &uniform),
        (Init::Normal(NormalOptions::default().mean(3.0).std(2.0)), 3.0, 2.0, &normal),
        (Init::TruncNormal(TruncNormalOptions::default().a(-1.0).b(1.0)), 0.0, truncated_std, &truncated),
    ];
    for (init, mean, std, reach) in cases {
        let scores = sample(&init, (400, 100))?.affine(1.0 / std, -mean / std)?;
        near(scores.mean_all()?.to_scalar()?, 0.0, 0.03);
        near(scores.sqr()?.mean_all()?.to_scalar()?, 1.0, 0.04);
        assert!(reach.contains(&scores.abs()?.max_all()?.to_scalar::<f64>()?), "{init}");
    }
    Ok(())
}

fn patterns() -> Result<()> {
    close(&sample(&Init::Ones, 2)?, &[1.0, 1.0]);
    close(&sample(&Init::Zeros, 2)?, &[0.0, 0.0]);
    close(&sample(&Init::Constant(ConstantOptions::new(3.0)), 2)?, &[3.0, 3.0]);
    close(&sample(&Init::Eye, (2, 3))?, &[1.0, 0.0, 0.0, 0.0, 1.0, 0.0]);
    close(&sample(&Init::Dirac(DiracOptions::default().groups(2)), (2, 1, 3))?, &[0.0, 1.0, 0.0, 0.0, 1.0, 0.0]);

    let rows = sample(&Init::Orthogonal(OrthogonalOptions::default().gain(3.0)), (2, 5))?;
    close(&rows.matmul(&rows.t()?)?, &[9.0, 0.0, 0.0, 9.0]);
    let sparse = sample(&Init::Sparse(SparseOptions::new(0.25)), (8, 3))?;
    assert_eq!(values(&sparse.eq(0.0)?.sum(0)?), [2.0; 3]);
    Ok(())
}

fn json() {
    reads_as!("kaiming_uniform", Init::KaimingUniform(KaimingOptions::default()));
    reads_as!("kaiming_normal", Init::KaimingNormal(KaimingOptions::default()));
    reads_as!("xavier_uniform", Init::XavierUniform(XavierOptions::default()));
    reads_as!("xavier_normal", Init::XavierNormal(XavierOptions::default()));
    reads_as!("uniform", Init::Uniform(UniformOptions::default()));
    reads_as!("normal", Init::Normal(NormalOptions::default()));
    reads_as!("trunc_normal", Init::TruncNormal(TruncNormalOptions::default()));
    reads_as!({ "type": "constant", "val": 3 }, Init::Constant(ConstantOptions::new(3.0)));
    reads_as!("dirac", Init::Dirac(DiracOptions::default()));
    reads_as!("orthogonal", Init::Orthogonal(OrthogonalOptions::default()));
    reads_as!({ "type": "sparse", "sparsity": 0.5 }, Init::Sparse(SparseOptions::new(0.5)));
    reads_as!("ones", Init::Ones);
    reads_as!("zeros", Init::Zeros);
    reads_as!("eye", Init::Eye);
    assert_eq!(Init::Constant(ConstantOptions::new(3.0)).to_string(), "constant(val=3)");
}

fn filling() -> Result<()> {
    let (target, mut generator) = (variable(vector(&[5.0, 6.0])), Generator::new(0));
    Init::Ones.fill(&target, &mut generator)?;
    close(&target, &[1.0, 1.0]);

    let map = VarMap::new();
    let layer = candle_nn::linear(2, 2, Init::Eye.var_builder(&map, DType::F64, CPU, &mut generator))?;
    close(layer.weight(), &[1.0, 0.0, 0.0, 1.0]);
    assert_eq!(map.all_vars().len(), 2);
    Ok(())
}
