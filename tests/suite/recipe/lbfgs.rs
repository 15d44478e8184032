//! What L-BFGS does beyond PyTorch's steps, which are among the cases.

use anyhow::Result;
use candle_core::{DType, Tensor, bail};
use candle_layers::optim::{LBFGS, LBFGSOptions, LineSearch};
use candle_layers::*;

use super::lone_weight;
use crate::common::*;

/// Its least value is at (1, 1), in a curved valley.
pub fn rosenbrock(point: &Tensor) -> candle_core::Result<Tensor> {
    let [x, y] = [point.get(0)?, point.get(1)?];
    (&x - 1.0)?.sqr()? + ((y - x.sqr()?)?.sqr()? * 100.0)?
}

fn searching() -> LBFGSOptions {
    LBFGSOptions::default().line_search_fn(LineSearch::StrongWolfe).max_iter(4)
}

#[test]
fn it_finds_the_minimum_and_resumes_on_the_way() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let path_of = |resumes: bool| -> Result<Vec<Vec<f64>>> {
        let (model, point) = lone_weight(&[-1.2, 1.0], DType::F64)?;
        let mut optimiser = LBFGS::new(model.trainable_variables(), searching())?;
        let mut path = Vec::new();
        for _ in 0..20 {
            optimiser.step(|| rosenbrock(&point))?;
            path.push(values(&point));
            if resumes {
                optimiser.save(&model, file.path())?;
                optimiser = LBFGS::new(model.trainable_variables(), LBFGSOptions::default())?;
                optimiser.load(&model, file.path())?;
            }
        }
        Ok(path)
    };
    let path = path_of(false)?;
    assert_eq!(path_of(true)?, path);
    check_close(&path[19], &[1.0, 1.0], 0.0, 1e-4)
}

#[test]
fn a_loss_that_fails_leaves_the_weights_as_they_were() -> Result<()> {
    let (model, point) = lone_weight(&[-1.2, 1.0], DType::F64)?;
    let mut optimiser = LBFGS::new(model.trainable_variables(), searching())?;
    let mut calls = 0;
    let outcome = optimiser.step(|| {
        calls += 1;
        if calls == 3 { bail!("the data ran out") } else { rosenbrock(&point) }
    });
    assert_refused(outcome, &["the data ran out"]);
    assert_eq!(values(&point), [-1.2, 1.0]);
    Ok(())
}
