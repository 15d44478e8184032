//! The dropouts' draws aren't PyTorch's, so these hold them to their definitions.

use anyhow::Result;
use candle_core::{DType, ModuleT, Tensor};
use candle_layers::*;

use crate::CPU;
use crate::common::*;

#[test]
fn a_channel_is_dropped_or_scaled_as_a_whole() -> Result<()> {
    let cases: [(&dyn ModuleT, _); 4] = [
        (&Dropout1d::default().with_seed(1), vec![40, 25, 6]),
        (&Dropout1d::default().with_seed(2), vec![1000, 6]),
        (&Dropout3d::default().with_seed(3), vec![40, 25, 1, 2, 3]),
        (&Dropout3d::default().with_seed(4), vec![1000, 3, 2, 1]),
    ];
    for (layer, shape) in cases {
        let x = Tensor::ones(shape, DType::F32, CPU)?;
        let y = values(&layer.forward_t(&x, true)?);
        let count = |value: f64| y.chunks(6).filter(|channel| **channel == [value; 6]).count();
        assert!(count(0.0) + count(2.0) == 1000 && (430..570).contains(&count(0.0)));
        assert_eq!(values(&layer.forward_t(&x, false)?), values(&x));
    }
    Ok(())
}

#[test]
fn alpha_dropout_keeps_the_mean_and_the_variance() -> Result<()> {
    const SATURATION: f64 = -1.7580993408473766;
    let (p, x) = (0.25, candle_core::Var::from_tensor(&random(100_000, 0).to_dtype(DType::F64)?)?);
    let layer = AlphaDropout::new(AlphaDropoutOptions::default().p(p))?.with_seed(1);
    let y = layer.forward(&x)?;
    let slopes = values(y.backward()?.get(&x).unwrap());

    let scale = ((1.0 - p) * (1.0 + p * SATURATION * SATURATION)).sqrt().recip();
    let output = |(x, &slope): (f64, &f64)| scale * (if slope == 0.0 { SATURATION } else { x } - p * SATURATION);
    check_close(&values(&y), &Vec::from_iter(values(&x).into_iter().zip(&slopes).map(output)), 0.0, 1e-12)?;
    assert!(slopes.iter().all(|&slope| slope == 0.0 || (slope - scale).abs() < 1e-12));
    check_close(&[values(&y.mean_all()?)[0], values(&y.var(0)?)[0]], &[0.0, 1.0], 0.0, 0.02)?;
    assert_eq!(values(&layer.forward_t(&x, false)?), values(&x));
    Ok(())
}
