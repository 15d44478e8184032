//! Averages of a model's weights, against their closed forms.

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_layers::optim::{
    AveragedModel, AveragedModelOptions, Optimizer, OptimizerConfig, Run, SGDOptions, Schedule,
};
use candle_layers::*;

use super::lone_weight;
use crate::common::*;
use crate::{CPU, snapshot};

fn fill(weight: &Tensor, value: f64) -> Result<()> {
    Ok(Init::Constant(ConstantOptions::new(value)).fill(weight, &mut Generator::new(0))?)
}

#[test]
fn an_average_is_equal_or_exponential_and_resumes() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let equal = AveragedModelOptions::default();
    for dtype in FLOATS {
        for (options, expected) in [(equal, 7.0), (equal.decay(0.75), 5.3125)] {
            let (model, weight) = lone_weight(&[100.0], dtype)?;
            let mut average = AveragedModel::new(&model, options)?;
            for value in [1.0, 4.0, 16.0] {
                fill(&weight, value)?;
                average.update_parameters(&model)?;
                average.save(file.path())?;
                average = AveragedModel::new(&model, options)?;
                average.load(file.path())?;
            }
            let [(name, actual)] = &snapshot(&average)[..] else { panic!("{}", average.summary()) };
            check_close(actual, &[expected], 1e-6, 0.0)?;
            assert!(name == "module.w" && average.trainable_variables().is_empty() && values(&weight) == [16.0]);
        }
    }
    Ok(())
}

#[test]
fn buffers_are_copied_unless_they_are_to_be_averaged() -> Result<()> {
    for (use_buffers, expected) in [(false, 3.0), (true, 2.0)] {
        let model = BatchNorm1dOptions::new(1).build(DType::F32, CPU, &mut Generator::new(0))?;
        let mut average = AveragedModel::new(&model, AveragedModelOptions::default().use_buffers(use_buffers))?;
        for mean in [1.0, 3.0] {
            fill(&model.buffers()[0], mean)?;
            average.update_parameters(&model)?;
        }
        assert_eq!(values(&average.module().buffers()[0]), [expected]);
    }
    Ok(())
}

#[derive(Clone)]
struct WithAverage {
    model: Container,
    average: AveragedModel<Container>,
}

impl_layer!(WithAverage { model, average });

/// The weight falls by 1 in each step.
#[test]
fn a_run_saves_an_average_that_is_beside_its_model() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for steps in 1..=3 {
        let (model, _) = lone_weight(&[0.0], DType::F32)?;
        let mut both = WithAverage { average: AveragedModel::new(&model, AveragedModelOptions::default())?, model };
        let sgd = OptimizerConfig::new(SGDOptions::default().lr(1.0));
        let mut run = match steps {
            1 => Run::new(sgd.build(&both)?, Schedule::default(), Generator::new(0)),
            _ => Run::resume(&mut both, &folder)?,
        };
        run.optimiser.step(&super::gradients_of(&both, 1.0)?)?;
        both.average.update_parameters(&both.model)?;
        run.advance();
        run.save(&both, &folder)?;
        check_close(&snapshot(&both.average)[0].1, &[-(1.0 + f64::from(steps)) / 2.0], 1e-6, 0.0)?;
    }
    Ok(())
}
