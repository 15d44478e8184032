//! LSTM and GRU as layers.

use anyhow::Result;
use candle_core::{DType, ModuleT, Tensor};
use candle_layers::*;
use candle_nn::{VarBuilder, VarMap};
use serde_json::json;

use super::parse;
use crate::common::*;
use crate::{CPU, snapshot};

#[test]
fn a_seed_gives_pytorchs_weights_under_its_names() -> Result<()> {
    let lstm = json!({"type": "LSTM", "input_size": 2, "hidden_size": 3, "num_layers": 2, "bidirectional": true, "proj_size": 2});
    let config: ModelConfig = parse(json!({"layers": [lstm, {"type": "GRU", "input_size": 4, "hidden_size": 2}]}));
    let mut model = config.build(DType::F32, CPU, &mut Generator::new(7))?;
    assert_eq!(ModelConfig::describing(&model), Some(config));
    let built = snapshot(&model);
    assert_eq!(built.len(), 4 * 5 + 4);
    for (name, actual) in &built {
        check_close(actual, &values(&answer(&format!("seeded recurrent/{name}"))), 0.0, 1e-7)?;
    }
    model.reset(&mut Generator::new(1))?;
    assert_ne!(snapshot(&model), built);
    model.reset(&mut Generator::new(7))?;
    assert_eq!(snapshot(&model), built);
    Ok(())
}

#[test]
fn a_sequence_may_come_in_parts() -> Result<()> {
    let x = random((7, 3, 4), 0);
    let lstm = LSTMOptions::new(4, 5).num_layers(2).build(DType::F32, CPU, &mut Generator::new(0))?;
    let (_, state) = lstm.forward_with_state(&x.narrow(0, 0, 6)?, None)?;
    let (last, _) = functional::lstm(&x.narrow(0, 6, 1)?, Some(&state.detach()), &lstm.parameters(), *lstm.options())?;
    check_close(&values(&last), &values(&lstm.forward(&x)?.narrow(0, 6, 1)?), 0.0, 1e-6)?;

    let map = VarMap::new();
    let gru = GRUOptions::new(4, 5).build_from(VarBuilder::from_varmap(&map, DType::F32, CPU))?;
    assert!(snapshot(&map).iter().all(|(_, values)| (1e-3..=0.448).contains(&largest(values))));
    let (_, state) = gru.forward_with_state(&x.narrow(0, 0, 2)?, None)?;
    let (rest, _) = functional::gru(&x.narrow(0, 2, 5)?, Some(&state), &gru.parameters(), *gru.options())?;
    check_close(&values(&rest), &values(&gru.forward(&x)?.narrow(0, 2, 5)?), 0.0, 1e-6)
}

#[test]
fn dropout_falls_between_the_layers_and_only_in_training() -> Result<()> {
    let x = random((4, 2, 3), 0);
    let build =
        |dropout| GRUOptions::new(3, 6).num_layers(2).dropout(dropout).build(DType::F32, CPU, &mut Generator::new(0));
    let [mut half, twin, none, all] = [build(0.5)?, build(0.5)?, build(0.0)?, build(1.0)?];
    assert_refused(half.forward(&x.narrow(2, 0, 2)?), &["input_size is 3"]);
    let first = values(&half.forward(&x)?);
    assert_eq!(first, values(&twin.forward(&x)?), "a refused call draws nothing");
    assert_ne!(first, values(&half.forward(&x)?));
    assert_eq!(values(&half.forward_t(&x, false)?), values(&none.forward(&x)?));
    half.eval();
    assert_eq!(values(&half.forward(&x)?), values(&none.forward(&x)?));

    let zeros = Tensor::zeros((4, 2, 6), DType::F32, CPU)?;
    let (second_alone, _) = functional::gru(&zeros, None, &all.parameters()[4..], GRUOptions::new(6, 6))?;
    assert_eq!(values(&all.forward(&x)?), values(&second_alone));
    Ok(())
}

#[test]
fn the_last_state_alone_reaches_every_parameter_that_is_not_frozen() -> Result<()> {
    let mut lstm = LSTMOptions::new(3, 4).bidirectional(true).build(DType::F64, CPU, &mut Generator::new(0))?;
    let x = random((5, 2, 3), 0).to_dtype(DType::F64)?;
    let gradients = |lstm: &LSTM| -> Result<Vec<_>> {
        let (_, state) = lstm.forward_with_state(&x, None)?;
        let gradients = state.c.sum_all()?.backward()?;
        Ok(lstm.parameters().iter().map(|parameter| gradients.get(parameter).map(values)).collect())
    };
    let mut expected = gradients(&lstm)?;
    assert!(expected.iter().all(|gradient| largest(gradient.as_ref().unwrap()) > 0.0));
    lstm.freeze("weight_hh_l0")?;
    expected[1] = None;
    assert_eq!(gradients(&lstm)?, expected);
    Ok(())
}

#[test]
fn a_long_sequence_and_an_empty_batch_work() -> Result<()> {
    let lstm = LSTMOptions::new(2, 3).build(DType::F32, CPU, &mut Generator::new(0))?;
    for shape in [(20_000, 1, 2), (3, 0, 2)] {
        let y = lstm.forward(&random(shape, 0))?;
        assert_eq!(y.dims(), [shape.0, shape.1, 3]);
        assert_eq!(autograd::backward(&y)?.get_ids().count(), 4);
    }
    Ok(())
}

#[test]
fn faults_are_named() -> Result<()> {
    let build = |options: LSTMOptions| options.build(DType::F32, CPU, &mut Generator::new(0));
    let options = LSTMOptions::new(2, 3).batch_first(true);
    assert_refused(build(options.proj_size(3)), &["proj_size", "hidden_size"]);
    assert_refused(build(options.num_layers(usize::MAX)), &["num_layers", "1024"]);
    assert_refused(build(options.hidden_size(usize::MAX)), &["more than the limit"]);

    let lstm = build(options)?;
    let x = random((4, 5, 2), 0);
    assert_refused(lstm.forward(&random(2, 0)), &["2 or 3 dimensions"]);
    assert_refused(lstm.forward(&random((4, 0, 2), 0)), &["from 1 to 4194304 steps"]);
    assert_refused(lstm.forward(&x.to_dtype(DType::F64)?), &["f64", "f32"]);
    let state = LSTMState { h: random((1, 4, 3), 0), c: random((4, 1, 3), 0) };
    assert_refused(lstm.forward_with_state(&x, Some(&state)), &["cell state", "[4, 1, 3]", "[1, 4, 3]"]);
    assert_refused(functional::lstm(&x, None, &lstm.parameters()[1..], options), &["4 parameters", "3"]);
    assert_refused(functional::lstm(&x, None, &lstm.parameters(), options.dropout(0.5)), &["dropout"]);

    let layers = json!([{"type": "gru", "input_size": 2, "hidden_size": 3, "bidirectional": true}, {"type": "linear", "in_features": 3, "out_features": 1}]);
    let config: ModelConfig = parse(json!({"layers": layers}));
    assert_refused(
        config.build(DType::F32, CPU, &mut Generator::new(0)),
        &["layers[1]: linear", "in_features is 3, not 6"],
    );
    Ok(())
}
